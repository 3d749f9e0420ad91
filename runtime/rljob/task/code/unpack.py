"""Unpacks a tar or zip archive of the user's files, once all of it is known to be within limits."""

import errno
import os
import tarfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from rljob.api import limits
from rljob.core.errors import JobError, Reason
from rljob.task.compression import TooLarge, check_compressed, check_unpacked, open_unpacked

OUR_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)
"""Errors that are no fault of the archive."""


def unpack(file: Path, target: Path, subject: str) -> Path:
    target.mkdir()
    try:
        check_compressed(file)
        if not _untar(file, target):
            with zipfile.ZipFile(file) as bundle:
                _check(file, ((one.filename, one.file_size) for one in bundle.infolist()))
                bundle.extractall(target)
    except TooLarge as error:
        raise JobError(Reason.INVALID_CODE, f"{subject}: {error}") from None
    except Exception as error:  # damage makes these libraries raise errors of a dozen kinds
        if isinstance(error, OSError) and error.errno in OUR_DISK:
            raise
        cause = str(error).replace(f"{target}/", "") or type(error).__name__
        problem = f"{subject} is not a usable tar or zip archive: {cause:.300}"
        raise JobError(Reason.INVALID_CODE, problem) from None
    return target


def _untar(file: Path, target: Path) -> bool:
    """Unpack the file if it is a tar archive, and return whether it is."""
    with open_unpacked(file) as stream:
        try:
            tar = tarfile.TarFile(fileobj=stream)
        except tarfile.ReadError:
            return False
        _check(file, ((one.name, one.size) for one in tar))
        # `tarfile` takes a damaged header for the archive's end, and would leave the rest out.
        stream.seek(tar.offset)
        if any(stream.read(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("it is damaged or cut short")
        tar.extractall(target, filter="data")
    return True


def _check(file: Path, entries: Iterable[tuple[str, int]]) -> None:
    """Check each entry's name and size against the limits."""
    total = 0
    for count, (name, size) in enumerate(entries, 1):
        if count > limits.ARCHIVE_ENTRIES:
            raise TooLarge(
                f"it has more than {limits.ARCHIVE_ENTRIES:,} entries, which is the limit. "
                "Leave out what the job does not need"
            )
        if excess := _excess(os.fsencode(name)):
            raise TooLarge(f"{name!r:.60}... {excess}, which is the limit. Rename it")
        total += max(size, 0)
        check_unpacked(file, total)


def _excess(path: bytes) -> str | None:
    if len(path) > limits.PATH_BYTES:
        return f"is a path of more than {limits.PATH_BYTES:,} bytes"
    names = path.strip(b"/").split(b"/")
    if len(names) > limits.ARCHIVE_DEPTH:
        return f"is nested more than {limits.ARCHIVE_DEPTH} deep"
    if max(map(len, names)) > limits.NAME_BYTES:
        return f"has a name of more than {limits.NAME_BYTES} bytes"
    return None
