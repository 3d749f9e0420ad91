"""`rljob export`: fetches an adapter whole and checked, or not at all."""

import contextlib
import hashlib
import importlib.util
import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.api.status import Status
from rljob.cli.adapter import is_whole
from rljob.cli.sources import RunSource
from rljob.core.errors import JobError, Reason, TransientError, fail_as
from rljob.core.retry import retrying
from rljob.core.text import size
from rljob.store import layout
from rljob.store.layout import ADAPTER, ADAPTER_FILES, ADAPTER_WEIGHTS
from rljob.store.reader import FolderReader


@dataclass(frozen=True)
class MergeOptions:
    base: str | None
    """The base model, if it is not where the run found it."""
    dtype: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class ChosenAdapter:
    """The adapter to export, with each file's SHA-256 as the trainer recorded it."""

    step: int
    folder: str
    digests: dict[str, str]
    supervised: int = 0
    """The steps of the warm start, if it has had no others."""

    @property
    def origin(self) -> str:
        if self.supervised:
            return f"step {self.supervised} of the warm start"
        return f"step {self.step}"


def export(
    source: RunSource, output: Path | None, checkpoint: str | None, merging: MergeOptions | None
) -> None:
    if checkpoint and not re.fullmatch(r"newest|best|[0-9]+", checkpoint):
        raise JobError(Reason.INVALID_CHECKPOINT, "--checkpoint takes newest, best or a step")
    for library in ("torch", "transformers", "peft") if merging else ():
        if not importlib.util.find_spec(library):
            raise ModuleNotFoundError(f"--merge needs {library}")
    output = output or Path(f"{source.name}-{'merged' if merging else 'adapter'}")
    with _draft_folder(output) as draft:
        adapter = draft.with_name(ADAPTER) if merging else draft
        choice, spec = _fetch(source, checkpoint, adapter)
        source.close()  # merging takes long, and needs no pod
        if merging:
            from rljob.cli.commands.merge import merge

            dtype = merging.dtype or json.loads(spec or "{}").get("model", {}).get("dtype", "auto")
            merge(adapter, draft, merging.base, dtype, trust_remote_code=merging.trust_remote_code)
        total = size(sum(path.stat().st_size for path in draft.iterdir()))
    result = "merged model" if merging else "adapter"
    print(f"Wrote the {result} of {choice.origin} to {output} ({total})")


@contextlib.contextmanager
def _draft_folder(output: Path) -> Iterator[Path]:
    """Yield a folder that takes the name `output` once it is complete."""
    output = output.resolve()
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write {output}", OSError):
        if output.exists() and (output == Path.cwd() or output.is_file() or any(output.iterdir())):
            message = f"{output} exists. Remove it, or choose another --output"
            raise JobError(Reason.INVALID_OUTPUT, message)
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".rljob-", dir=output.parent)
    with scratch:
        yield (draft := Path(scratch.name, "result"))
        draft.rename(output)


@retrying(tries=3)  # a live trainer may end, or prune, as we read
def _fetch(
    source: RunSource, checkpoint: str | None, target: Path
) -> tuple[ChosenAdapter, bytes | None]:
    """Copy the adapter to `target`. Return which it is, and the run's spec."""
    target.mkdir(exist_ok=True)
    status = source.status()
    if not checkpoint and status.phase != "Succeeded":
        hint = status.checkpoint and "--checkpoint newest takes a checkpoint's"
        message = f"{source.name} has no final adapter: it is {status.phase}. "
        raise JobError(Reason.NO_RESULTS, message + (hint or "Nor a checkpoint"))
    with source.reading() as folder:
        choice = _choose(folder, checkpoint, status)
        for name in ADAPTER_FILES:
            _copy(folder, choice, target / name)
        spec = folder.read(layout.SPEC)
    _check(target)
    return choice, spec


def _choose(folder: FolderReader, checkpoint: str | None, status: Status) -> ChosenAdapter:
    entries = layout.CheckpointId.among(folder.stamps(layout.CHECKPOINTS))
    if checkpoint == "best":
        if (wanted := status.checkpoint.best_step if status.checkpoint else None) is None:
            message = (
                "no checkpoint is known to be the best: that takes a result of `evaluation` "
                "that rests on most of its prompts"
            )
            raise JobError(Reason.NO_RESULTS, message)
    else:
        wanted = None if checkpoint == "newest" else int(checkpoint or status.step)
    for entry in reversed(entries):
        if wanted in (None, entry.step) and (manifest := folder.read(entry.manifest)):
            try:
                files = layout.CheckpointManifest.model_validate_json(manifest).files
                digests = {name: files[f"{ADAPTER}/{name}"] for name in ADAPTER_FILES}
            except (ValueError, LookupError):
                raise JobError(Reason.DAMAGED, f"{entry.manifest} is damaged") from None
            if checkpoint:
                return ChosenAdapter(
                    entry.step, f"{entry.path}/{ADAPTER}", digests, entry.supervised
                )
            weights = {ADAPTER_WEIGHTS: digests[ADAPTER_WEIGHTS]}
            return ChosenAdapter(entry.step, ADAPTER, weights, entry.supervised)
    if not checkpoint:
        return ChosenAdapter(status.step, ADAPTER, {})
    if not entries or wanted is None:
        raise JobError(Reason.NO_RESULTS, "there is no checkpoint yet")
    steps = ", ".join(map(str, sorted({entry.step for entry in entries})))
    message = f"there is no checkpoint of step {wanted}, but of {steps}"
    raise JobError(Reason.INVALID_CHECKPOINT, message)


def _copy(folder: FolderReader, choice: ChosenAdapter, target: Path) -> None:
    name, digest = f"{choice.folder}/{target.name}", hashlib.sha256()
    try:
        with target.open("wb") as file:
            for chunk in folder.chunks(name):
                digest.update(chunk)
                file.write(chunk)
    except FileNotFoundError:
        raise TransientError(Reason.MISSING, f"the run has no {name}") from None
    except OSError as problem:  # of the storage, or of this computer's disk
        raise JobError(Reason.STORAGE_FAILING, f"cannot copy {name}: {problem}") from None
    if choice.digests.get(target.name) not in (None, digest.hexdigest()):
        raise JobError(Reason.DAMAGED, f"{name} is damaged: it does not match the trainer's digest")


def _check(adapter: Path) -> None:
    if not is_whole(adapter):
        raise JobError(Reason.DAMAGED, "the adapter's files are damaged. Try --checkpoint")
