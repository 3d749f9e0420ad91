"""Marks a checkpoint's folder while the learner writes it in the background. Free of torch.

A file does that, and not a call, as the learner takes one call at a time and is busy training.
"""

import asyncio
from pathlib import Path

MARK = ".unfinished"
"""It is empty while the writing goes on, and says why if that has failed."""
POLL_SECONDS = 0.1


def begin(folder: Path) -> None:
    (folder / MARK).touch()


def end(folder: Path, error: Exception | None = None) -> None:
    if error:
        for file in list(folder.rglob("*.safetensors")):
            file.unlink()  # a full disk must have room for the words
        (folder / MARK).write_text(str(error) or type(error).__name__)
    else:
        (folder / MARK).unlink()


async def wait(folder: Path) -> None:
    """Return once the folder is whole, or raise an OSError if it never will be."""
    try:
        while not (problem := (folder / MARK).read_text()):
            await asyncio.sleep(POLL_SECONDS)
    except FileNotFoundError:
        if folder.is_dir():
            return
        raise
    raise OSError(f"the trainer cannot write it to its own disk: {problem}")
