"""The user's files: fetched, recorded as an archive, and unpacked for the workers."""

import contextlib
import filecmp
import io
import os
import tarfile
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rljob.api.manifest import ARCHIVE
from rljob.api.spec import Spec
from rljob.core.bundle import datasets, functions, write_tar
from rljob.core.errors import ClassifiedError, Reason
from rljob.core.redact import public_name
from rljob.store.layout import ORIGIN
from rljob.task.code import requirements
from rljob.task.code.unpack import unpack
from rljob.task.code.workspace import Workspace
from rljob.task.download import download

FILE_BYTES = 1 << 20
TOTAL_BYTES = 32 << 20
MOST_FILES = 5000
NOT_CODE = (ORIGIN, "pyvenv.cfg", "conda-meta")
"""What marks the folder of a run, or of an installed Python."""


def prepare(
    spec: Spec, folder: Path | None, archive: bytes | None, workspace: Workspace
) -> tuple[bytes, bool]:
    """Fill the workspace, from `archive` if there is one.

    Returns the archive, and whether the Python or data files in the folder differ from it.
    """
    fetched = workspace.code.with_name("fetched")
    if spec.code and spec.code.url:
        try:
            folder = _fetch(spec.code.url, fetched)
        except ClassifiedError:
            if archive is None:
                raise
            folder = None
    elif folder and (folder / ARCHIVE).is_file():
        folder = unpack(folder / ARCHIVE, fetched, f"code.configMap: {ARCHIVE}")
    if archive is None:
        archive = write_tar(_worth_recording(spec, folder) if folder else [])
    workspace.code.mkdir()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(workspace.code, filter="data")
        data = {os.path.normpath(dataset.source) for dataset in datasets(spec)}
        watched = [name for name in tar.getnames() if name.endswith(".py") or name in data]
    changed = bool(folder and any(filecmp.cmpfiles(folder, workspace.code, watched, False)[1:]))
    if folder:
        _link_the_rest(folder, workspace.code)
    if spec.code and spec.code.requirements:
        requirements.install(spec.code.requirements, workspace)
    return archive, changed


def _fetch(url: str, target: Path) -> Path:
    file = download(url, target.with_suffix(".archive"), Reason.INVALID_CODE)
    unpack(file, target, f"code.url: {public_name(url)}")
    # A repository's archive wraps everything in one folder. A lone package is not such a wrapper.
    top = [path for path in target.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    wrapped = len(top) == 1 and top[0].is_dir() and not (top[0] / "__init__.py").exists()
    return top[0] if wrapped else target


def _worth_recording(spec: Spec, folder: Path) -> Iterator[tuple[str, bytes, bool]]:
    """Choose small files, Python first. A job that runs no code of its own needs only its data."""
    data = [folder / dataset.source for dataset in datasets(spec)]
    found = list(islice(_walk(folder), 10 * MOST_FILES)) if functions(spec) else []
    inside = [path for path in data if path.is_relative_to(folder) and ".." not in path.parts]
    found += filter(os.path.isfile, inside)
    chosen: dict[Path, bytes] = {}
    room = TOTAL_BYTES
    for path in sorted(set(found), key=lambda path: (path.suffix != ".py", len(path.parts), path)):
        most = room if path.suffix == ".py" else min(room, FILE_BYTES)
        with contextlib.suppress(OSError):  # unrelated files may come and go
            if len(chosen) < MOST_FILES and path.stat().st_size <= most:
                content = chosen[path] = path.read_bytes()
                room -= len(content)
    for path, content in sorted(chosen.items()):
        yield str(path.relative_to(folder)), content, os.access(path, os.X_OK)


def _walk(folder: Path) -> Iterator[Path]:
    """Readable files, nearest first. Hidden names are left out, a ConfigMap's `..data` too."""
    folders = deque([folder])
    while folders:
        for path in sorted(folders.popleft().glob("*")):
            if path.name.startswith((".", "__pycache__")) or not os.access(path, os.R_OK):
                continue
            if path.is_file() and path.suffix != ".log":
                yield path
            elif path.is_dir() and not path.is_symlink() and _may_hold_code(path):
                folders.append(path)


def _may_hold_code(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and not any((folder / name).exists() for name in NOT_CODE)


def _link_the_rest(folder: Path, copy: Path) -> None:
    """Link to the files that were too big to record, so that the code can still open them."""
    for path in folder.glob("*"):
        twin = copy / path.name
        if twin.is_dir() and path.is_dir():
            _link_the_rest(path, twin)
        elif not twin.exists() and path.name != "__pycache__":
            twin.symlink_to(path)
