"""Digests, which tell whether something has changed."""

import hashlib
import json
from pathlib import Path

WINDOWS, WINDOW_BYTES = 512, 128 << 10


def digest(value: object) -> str:
    """The digest of anything that JSON can hold. Pods and runs keep it, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """The digest of a file. Above 64 MiB, it is of the size and of evenly spread parts."""
    size = path.stat().st_size
    result = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for window in range(WINDOWS):
            if size > WINDOWS * WINDOW_BYTES:
                file.seek((size - WINDOW_BYTES) * window // (WINDOWS - 1))
            result.update(file.read(WINDOW_BYTES))
    return result.hexdigest()[:16]


def sha256(path: Path) -> str:
    """The SHA-256 of a whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
