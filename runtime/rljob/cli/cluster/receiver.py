"""The program that receives a folder in a pod, and gives it its name only once it is whole.

It is sent as text, so it uses only the standard library. Its arguments are the folder, and each
file's size and SHA-256 as JSON. If it answers SEND, the files follow on its input, in that order.
"""

import hashlib
import json
import os
import shutil
import signal
import struct
import sys
import tempfile
from pathlib import Path

ANSWER = struct.Struct(">cI")
"""An answer's header: its kind, and the length of its text."""
SEND, STORED, SAME, TAKEN, DAMAGED, FAILED = b"?", b"+", b"=", b"T", b"D", b"F"
CHUNK_BYTES = 1 << 20
IDLE_SECONDS = 300

Listing = dict[str, tuple[int, str]]


def describe(file: Path) -> tuple[int, str]:
    """A file's size and SHA-256."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
        return stream.tell(), digest.hexdigest()


def receive(target: Path, listing: Listing) -> bytes:
    """Store the files as `target`, and return the last answer."""
    if target.is_file() or (target.exists() and any(target.iterdir())):
        return SAME if _holds(target, listing) else TAKEN
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.upload-"
    earlier = [path for path in target.parent.iterdir() if path.name.startswith(prefix)]
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
        for path in earlier:  # moved first, so that an upload that still runs cannot finish half
            shutil.rmtree(path.rename(Path(scratch, "earlier")))
        (draft := Path(scratch, "draft")).mkdir()
        _answer(SEND)
        for name, (size, _) in listing.items():
            _copy_input(draft / name, size)
        if not _holds(draft, listing):
            return DAMAGED
        _sync(draft)
        draft.rename(target)
    _sync(target.parent)
    return STORED


def _holds(folder: Path, listing: Listing) -> bool:
    files = {folder / name: tuple(entry) for name, entry in listing.items()}
    return all(file.is_file() and describe(file) == entry for file, entry in files.items())


def _copy_input(file: Path, size: int) -> None:
    """Copy `size` bytes of the input, or as many as come."""
    with file.open("wb") as stream:
        while chunk := sys.stdin.buffer.read(min(CHUNK_BYTES, size - stream.tell())):
            stream.write(chunk)
            signal.alarm(IDLE_SECONDS)
    _sync(file)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _answer(kind: bytes, text: bytes = b"") -> None:
    signal.alarm(IDLE_SECONDS)  # ends us, should the caller vanish with its connection open
    sys.stdout.buffer.write(ANSWER.pack(kind, len(text)) + text)
    sys.stdout.buffer.flush()


def main(folder: str, listing: str) -> None:
    import fcntl

    fcntl.flock(os.open("/", os.O_RDONLY), fcntl.LOCK_SH)  # the pod stays while this is held
    os.umask(0o022)  # a trainer may run as another user
    try:
        _answer(receive(Path(folder), json.loads(listing)))
    except OSError as problem:
        _answer(FAILED, str(problem.strerror or problem).encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
