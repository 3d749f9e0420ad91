"""The learner's files as bytes, so that only one process needs the storage. Free of torch."""

from dataclasses import dataclass, field
from pathlib import Path

import fsspec
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

from rljob.core.errors import JobError, Reason
from rljob.store.layout import ADAPTER, ADAPTER_FILES, OPTIMIZER, RANDOM

CONFIG, WEIGHTS = (f"{ADAPTER}/{name}" for name in ADAPTER_FILES)
UNREADABLE = (
    EntryNotFoundError,
    FileNotFoundError,
    ImportError,
    NotADirectoryError,
    PermissionError,
    RepositoryNotFoundError,
    ValueError,
)


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter to start from. A checkpoint also has the optimiser's and the generator's state."""

    location: str
    reason: Reason
    subject: str
    """What its errors begin with."""
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def error(self, fault: str) -> JobError:
        return JobError(self.reason, f"{self.subject}: the adapter at {self.location} {fault}")


def read_start(init_from: str | None, checkpoint: Path | None) -> StoredAdapter | None:
    """Read what training starts from: a checkpoint, else the adapter of `lora.initFrom`."""
    if checkpoint:
        location = str((checkpoint / CONFIG).parent.absolute())
        stored = StoredAdapter(location, Reason.INVALID_CHECKPOINT, "Cannot resume")
    elif init_from:
        stored = StoredAdapter(init_from, Reason.INVALID_LORA, "lora.initFrom")
    else:
        return None
    try:
        for path in (CONFIG, WEIGHTS):
            stored.files[path] = _read(stored.location, Path(path).name)
    except UNREADABLE as error:
        raise stored.error(f"cannot be read: {error}") from error
    if checkpoint:
        for path in (OPTIMIZER, RANDOM):
            stored.files[path] = (checkpoint / path).read_bytes()
    return stored


def _read(location: str, name: str) -> bytes:
    if "://" in location:
        with fsspec.open(f"{location.rstrip('/')}/{name}", "rb") as file:
            return bytes(file.read())
    if location.startswith("/"):
        return Path(location, name).read_bytes()
    return Path(hf_hub_download(location, name)).read_bytes()


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
