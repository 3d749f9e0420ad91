"""Lossless patches between two versions of a weights file, which have the same length.

A file is read as 16-bit words, of which a step of training changes few, and those by little. A
patch is one zstd stream. For each block it has a bit for each word, set if the word differs, and
then the differences: all their low bytes, and all their high bytes. It also works backwards.
"""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import zstandard
from numpy.typing import NDArray

BLOCK_BYTES = 4 << 20
"""Neither side holds more than a few blocks at a time."""


class BadPatch(ValueError):
    """A patch is damaged, or is for a file of another length."""


def write_patch(old: Path, new: Path, patch: Path) -> None:
    """Write what turns `old` into `new`."""
    if old.stat().st_size != new.stat().st_size:
        raise BadPatch(f"{old.name} and {new.name} differ in length")
    compressor = zstandard.ZstdCompressor(level=1)
    with (
        old.open("rb") as before,
        new.open("rb") as after,
        compressor.stream_writer(patch.open("wb")) as stream,
    ):
        while block := before.read(BLOCK_BYTES):
            differences = _words(after.read(BLOCK_BYTES)) - _words(block)
            changed = differences != 0
            steps = differences[np.flatnonzero(changed)]
            zigzag = (steps << 1) ^ (steps >> 15)  # a small step has no high byte, up or down
            for part in (np.packbits(changed), *zigzag.view(np.uint8).reshape(-1, 2).T):
                stream.write(part.tobytes())
                stream.flush()  # so that each part gets a code of its own


def apply_patch(source: Path, patch: Path, target: Path, *, backwards: bool = False) -> str:
    """Write the patched `source` to `target`, and return the SHA-256 of that.

    The caller must compare it: a patch for other content applies without an error.
    """
    digest = hashlib.sha256()
    behind: list[Future[Any]] = []
    with (
        source.open("rb") as before,
        target.open("wb") as after,
        zstandard.ZstdDecompressor().stream_reader(patch.open("rb")) as stream,
        ThreadPoolExecutor(2) as threads,  # hash and write a block while the next is patched
    ):
        while block := before.read(BLOCK_BYTES):
            words = _words(block).copy()
            changed = np.unpackbits(_read(stream, -(-len(words) // 8)), count=len(words))
            places = np.flatnonzero(changed.view(np.bool_))
            low, high = (_read(stream, len(places)).astype(np.uint16) for _ in range(2))
            zigzag = low | high << 8
            steps = ((zigzag >> 1) ^ -(zigzag & 1)).view(np.int16)
            words[places] += -steps if backwards else steps
            patched = words.view(np.uint8)[: len(block)].data
            _finish(behind)
            behind = [threads.submit(use, patched) for use in (digest.update, after.write)]
        _finish(behind)
    return digest.hexdigest()


def _finish(jobs: list[Future[Any]]) -> None:
    for job in jobs:
        job.result()


def _words(block: bytes) -> NDArray[np.int16]:
    return np.frombuffer(block + b"\0" * (len(block) % 2), np.int16)


def _read(stream: IO[bytes], count: int) -> NDArray[np.uint8]:
    try:
        data = stream.read(count)
    except zstandard.ZstdError as error:
        raise BadPatch(f"the patch is damaged: {error}") from None
    if len(data) < count:
        raise BadPatch("the patch ends before the file does")
    return np.frombuffer(data, np.uint8)
