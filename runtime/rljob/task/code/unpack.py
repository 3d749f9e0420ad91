"""Unpacks a tar or zip archive of the user's files."""

import tarfile
import zipfile
import zlib
from pathlib import Path

from rljob.core.errors import JobError, Reason


def unpack(file: Path, target: Path, subject: str) -> Path:
    target.mkdir()
    try:
        if tarfile.is_tarfile(file):
            with tarfile.open(file) as tar:
                tar.extractall(target, filter="data")
        else:
            with zipfile.ZipFile(file) as bundle:
                bundle.extractall(target)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        problem = f"{subject} is not a usable tar or zip archive: {error}"
        raise JobError(Reason.INVALID_CODE, problem) from None
    return target
