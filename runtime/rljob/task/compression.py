"""Opens compressed files, and refuses one that would unpack to far more than its size."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from rljob.api import limits

OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00|\x5d\x00\x00": lzma.open,
}
"""By how a file begins."""


class TooLarge(ValueError):
    """A file is past a limit. The message says which, and what to do."""


def open_unpacked(path: Path, encoding: str | None = None) -> IO[Any]:
    """Open a file that may be compressed: as text in `encoding`, or else as bytes."""
    opener = _opener(path) or open
    opened: IO[Any] = opener(path, "rt" if encoding else "rb", encoding=encoding)
    return opened


def check_compressed(path: Path) -> None:
    """Read a compressed file through, to check its size and its checksum. Nothing is kept."""
    if opener := _opener(path):
        with opener(path) as stream:
            while stream.read(limits.MIB):
                check_unpacked(path, stream.tell())


def check_unpacked(
    path: Path, size: int, least: int = limits.UNPACKED_BYTES, ratio: int = limits.UNPACKED_RATIO
) -> None:
    """Raise `TooLarge` if `size` is more than the file may unpack to."""
    if size > least and size > ratio * path.stat().st_size:
        raise TooLarge(
            f"it unpacks to more than {limits.in_mib(least)} and more than {ratio:,} times its "
            "size, which is the limit. If it is meant to, store it uncompressed"
        )


def _opener(path: Path) -> Callable[..., Any] | None:
    with path.open("rb") as file:
        head = file.read(16)
    return next((opener for magic, opener in OPENERS.items() if re.match(magic, head)), None)
