"""`rljob export`: fetches an adapter whole and checked, or not at all."""

import contextlib
import hashlib
import importlib.util
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.api.errors import JobError
from rljob.api.status import Status
from rljob.cli.archive import size
from rljob.cli.cluster.pod_folder import Broken
from rljob.cli.sources import RunSource
from rljob.store.reader import FolderReader

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CHECKPOINT = re.compile(r"step-(\d+)-attempt-(\d+)")
TRIES = 3


@dataclass(frozen=True)
class Merging:
    base: str | None = None
    """The base model, if it is not where the run found it."""
    dtype: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ChosenAdapter:
    step: int
    folder: str
    digests: dict[str, str]
    """SHA-256 by file, as the trainer recorded them."""


def export(
    source: RunSource, output: Path | None, checkpoint: str | None, how: Merging | None
) -> None:
    if checkpoint and not re.fullmatch(r"newest|best|[0-9]+", checkpoint):
        raise JobError("InvalidCheckpoint", "--checkpoint takes newest, best or a step")
    for library in ("torch", "transformers", "peft") if how else ():
        if not importlib.util.find_spec(library):
            raise ModuleNotFoundError(f"--merge needs {library}")
    output = output or Path(f"{source.name}-{'merged' if how else 'adapter'}")
    with _whole(output) as draft:
        adapter = draft.with_name("adapter") if how else draft
        step, spec = _fetch(source, checkpoint, adapter)
        source.close()  # merging takes long, and needs no pod
        if how:
            from rljob.cli.commands.merge import merge

            dtype = how.dtype or json.loads(spec or "{}").get("model", {}).get("dtype", "auto")
            merge(adapter, draft, how.base, dtype, trust_remote_code=how.trust_remote_code)
        total = size(sum(path.stat().st_size for path in draft.iterdir()))
    print(f"Wrote the {'merged model' if how else 'adapter'} of step {step} to {output} ({total})")


@contextlib.contextmanager
def _whole(output: Path) -> Iterator[Path]:
    """A folder that takes the name `output` once it is complete."""
    output = output.resolve()
    try:
        if output.exists() and (
            not output.is_dir() or any(output.iterdir()) or output == Path.cwd()
        ):
            raise JobError(
                "InvalidOutput", f"{output} exists. Remove it, or choose another --output"
            )
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".rljob-", dir=output.parent))
    except OSError as problem:
        raise JobError("InvalidOutput", f"cannot write {output}: {problem.strerror}") from None
    try:
        yield scratch / "result"
        (scratch / "result").rename(output)
    finally:
        shutil.rmtree(scratch)


def _fetch(source: RunSource, checkpoint: str | None, target: Path) -> tuple[int, bytes | None]:
    """Returns the step, and the run's spec. A live trainer may end, or prune, as we read."""
    target.mkdir()
    for tries_left in reversed(range(TRIES)):
        try:
            status = source.status()
            if not checkpoint and status.phase != "Succeeded":
                raise _unfinished(source.name, status)
            with source.reading() as folder:
                choice = _choose(folder, checkpoint, status)
                for name in (CONFIG, WEIGHTS):
                    _copy(folder, choice, target / name)
                spec = folder.read("spec.json")
            break
        except JobError as error:
            if not tries_left or not (isinstance(error, Broken) or error.reason == "Missing"):
                raise
    _check(target)
    return choice.step, spec


def _unfinished(name: str, status: Status) -> JobError:
    other = "--checkpoint newest takes a checkpoint's" if status.checkpoint else "Nor a checkpoint"
    return JobError("NoResults", f"{name} has no final adapter: it is {status.phase}. {other}")


def _choose(folder: FolderReader, checkpoint: str | None, status: Status) -> ChosenAdapter:
    found = filter(None, map(CHECKPOINT.fullmatch, folder.stamps("checkpoints")))
    # As in resuming, a later attempt's checkpoint is newer whatever its step.
    entries = sorted(((int(m[2]), int(m[1]), f"checkpoints/{m[0]}") for m in found), reverse=True)
    if checkpoint == "best":
        if not (wanted := status.checkpoint and status.checkpoint.best_step):
            message = "no checkpoint is known to be the best: that takes a result of `evaluation`"
            raise JobError("NoResults", message)
    else:
        wanted = None if checkpoint == "newest" else int(checkpoint or status.step)
    for _, step, path in entries:
        if wanted in (None, step) and (manifest := folder.read(f"{path}/manifest.json")):
            try:
                files = json.loads(manifest)["files"]
                digests = {name: files[f"adapter/{name}"] for name in (CONFIG, WEIGHTS)}
            except (ValueError, LookupError, TypeError):
                raise JobError("Damaged", f"{path}/manifest.json is damaged") from None
            if checkpoint:
                return ChosenAdapter(step, f"{path}/adapter", digests)
            return ChosenAdapter(step, "adapter", {WEIGHTS: digests[WEIGHTS]})
    if not checkpoint:
        return ChosenAdapter(status.step, "adapter", {})
    if not entries or wanted is None:
        raise JobError("NoResults", "there is no checkpoint yet")
    steps = ", ".join(map(str, sorted({step for _, step, _ in entries})))
    raise JobError("InvalidCheckpoint", f"there is no checkpoint of step {wanted}, but of {steps}")


def _copy(folder: FolderReader, choice: ChosenAdapter, target: Path) -> None:
    name, digest = f"{choice.folder}/{target.name}", hashlib.sha256()
    try:
        with target.open("wb") as file:
            for chunk in folder.chunks(name):
                digest.update(chunk)
                file.write(chunk)
    except FileNotFoundError:
        raise JobError("Missing", f"the run has no {name}") from None
    except OSError as problem:  # of the storage, or of this computer's disk
        raise JobError("StorageFailing", f"cannot copy {name}: {problem}") from None
    if choice.digests.get(target.name) not in (None, digest.hexdigest()):
        raise JobError("Damaged", f"{name} is damaged: it does not match the trainer's digest")


def _check(adapter: Path) -> None:
    """A safetensors file starts with a table of its tensors, which says how long it must be."""
    length = (adapter / WEIGHTS).stat().st_size
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        with (adapter / WEIGHTS).open("rb") as file:
            table = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), length)))
            table.pop("__metadata__", None)
            end = file.tell() + max(tensor["data_offsets"][1] for tensor in table.values())
        if end == length and json.loads((adapter / CONFIG).read_bytes())["peft_type"]:
            return
    raise JobError("Damaged", "the adapter's files are damaged. Try --checkpoint")
