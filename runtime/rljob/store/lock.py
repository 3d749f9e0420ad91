"""The lock that `rljob run` holds on its folder."""

import fcntl
from pathlib import Path
from typing import IO

from rljob.core.errors import JobError, Reason, TransientError, fail_as
from rljob.core.retry import retrying
from rljob.store.layout import LOCK, ORIGIN

STRAY = {"lost+found", ".DS_Store", "Thumbs.db", ".gitkeep", ".keep"}
"""What other programs leave in a folder that is empty to its user."""


@retrying(pause=0.02, tries=10)  # `is_locked` takes it for an instant
def lock_folder(folder: Path) -> IO[str]:
    """Take an empty folder or a run's, until the returned file is closed."""
    with fail_as(Reason.INVALID_OUTPUT, f"--output: cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()} - STRAY
        if names and not names & {LOCK, ORIGIN}:
            raise JobError(Reason.INVALID_OUTPUT, f"--output: {folder} is not empty, and not a run")
        lock = (folder / LOCK).open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        message = f"--output: another run is using {folder}"
        raise TransientError(Reason.INVALID_OUTPUT, message) from None
    return lock


def is_locked(location: str) -> bool | None:
    """Whether `rljob run` is using the folder, or None if it is not a local run's."""
    try:
        with Path(location, LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as problem:
        return isinstance(problem, BlockingIOError) or None
    return False
