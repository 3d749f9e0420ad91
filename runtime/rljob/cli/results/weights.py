"""Chooses a run's adapter or model, and fetches it whole and checked."""

import hashlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rljob.api.status import Status
from rljob.cli.adapter import is_whole, is_whole_model
from rljob.cli.sources import RunSource
from rljob.core.digest import sha256
from rljob.core.errors import JobError, Reason, TransientError
from rljob.core.retry import retrying
from rljob.store import layout
from rljob.store.identity import no_checkpoint
from rljob.store.layout import ADAPTER, ADAPTER_FILES, MODEL, MODEL_CONFIG
from rljob.store.reader import FolderReader


@dataclass(frozen=True)
class ChosenWeights:
    """The adapter or model to export."""

    step: int
    folder: str
    digests: dict[str, str | None]
    """Its files, each with its SHA-256 as the trainer recorded it, if that is to be checked."""
    supervised: int = 0
    """The steps of the warm start, if it has had no others."""

    @property
    def kind(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def origin(self) -> str:
        if self.supervised:
            return f"step {self.supervised} of the warm start"
        return f"step {self.step}"


@retrying(tries=3)
def kind_of(source: RunSource, checkpoint: str | None) -> str:
    """Whether the run has an adapter or a model."""
    return _find(source, checkpoint).kind


@retrying(tries=3)  # a live trainer may end, or prune, as we read
def fetch_weights(source: RunSource, checkpoint: str | None, target: Path) -> ChosenWeights:
    """Copy the adapter or model to `target`, and return which it is."""
    choice = _find(source, checkpoint)
    with source.reading() as folder:
        for name in choice.digests:
            _copy(folder, choice, name, target / name)
    if not (is_whole_model if choice.kind == MODEL else is_whole)(target):
        raise JobError(Reason.DAMAGED, f"the {choice.kind}'s files are damaged. Try --checkpoint")
    return choice


def _find(source: RunSource, checkpoint: str | None) -> ChosenWeights:
    status = source.status()
    if not checkpoint and status.phase != "Succeeded":
        hint = status.checkpoint and "--checkpoint newest takes a checkpoint's"
        message = f"{source.name} has no final adapter or model: it is {status.phase}. "
        raise JobError(Reason.NO_RESULTS, message + (hint or "Nor a checkpoint"))
    with source.reading() as folder:
        return _choose(folder, checkpoint, status)


def best_step(status: Status) -> int:
    if not status.checkpoint or status.checkpoint.best_step is None:
        message = (
            "no checkpoint is known to be the best: that takes a result of `evaluation` "
            "that rests on most of its prompts"
        )
        raise JobError(Reason.NO_RESULTS, message)
    return status.checkpoint.best_step


def _choose(folder: FolderReader, checkpoint: str | None, status: Status) -> ChosenWeights:
    entries = layout.CheckpointId.among(folder.stamps(layout.CHECKPOINTS))
    if checkpoint == "best":
        wanted: int | None = best_step(status)
    else:
        wanted = None if checkpoint == "newest" else int(checkpoint or status.step)
    for entry in reversed(entries):
        if wanted in (None, entry.step) and (manifest := folder.read(entry.manifest)):
            try:
                kind, digests = _listed(layout.CheckpointManifest.model_validate_json(manifest))
            except (ValueError, LookupError):
                raise JobError(Reason.DAMAGED, f"{entry.manifest} is damaged") from None
            if checkpoint:
                return ChosenWeights(entry.step, f"{entry.path}/{kind}", digests, entry.supervised)
            # The result's other files may have been edited on purpose.
            digests |= {name: None for name in digests if not name.endswith(".safetensors")}
            return ChosenWeights(entry.step, kind, digests, entry.supervised)
    if not checkpoint:
        if MODEL_CONFIG in (names := folder.stamps(MODEL)) and not folder.stamps(ADAPTER):
            return ChosenWeights(
                status.step, MODEL, {name: None for name in names if Path(name).suffix}
            )
        return ChosenWeights(status.step, ADAPTER, dict.fromkeys(ADAPTER_FILES))
    if not entries or wanted is None:
        raise JobError(Reason.NO_RESULTS, "there is no checkpoint yet")
    message = no_checkpoint(wanted, {entry.step for entry in entries})
    raise JobError(Reason.INVALID_CHECKPOINT, message)


def _listed(manifest: layout.CheckpointManifest) -> tuple[str, dict[str, str | None]]:
    """Whether a checkpoint has an adapter or a model, and the digests of that one's files."""
    if manifest.format == layout.FORMAT:
        return ADAPTER, {name: manifest.files[f"{ADAPTER}/{name}"] for name in ADAPTER_FILES}
    if manifest.format > layout.FULL_FORMAT:
        message = f"the checkpoint has format {manifest.format}, which needs a newer release"
        raise JobError(Reason.INVALID_CHECKPOINT, f"{message} of RLJob")
    paths = {PurePosixPath(name): digest for name, digest in manifest.files.items()}
    own = [path for path in paths if path.is_relative_to(MODEL)]
    if any(".." in path.parts for path in own):
        raise ValueError("a file lies outside the model")
    return MODEL, {str(path.relative_to(MODEL)): paths[path] for path in own}


def _copy(folder: FolderReader, choice: ChosenWeights, file_name: str, target: Path) -> None:
    name, wanted = f"{choice.folder}/{file_name}", choice.digests[file_name]
    digest = hashlib.sha256()
    try:
        if wanted and target.exists() and sha256(target) == wanted:  # from a try that broke off
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for chunk in folder.chunks(name):
                digest.update(chunk)
                file.write(chunk)
    except FileNotFoundError:
        raise TransientError(Reason.MISSING, f"the run has no {name}") from None
    except OSError as problem:  # of the storage, or of this computer's disk
        raise JobError(Reason.STORAGE_FAILING, f"cannot copy {name}: {problem}") from None
    if wanted not in (None, digest.hexdigest()):
        raise JobError(Reason.DAMAGED, f"{name} is damaged: it does not match the trainer's digest")
