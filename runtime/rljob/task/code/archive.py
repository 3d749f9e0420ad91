"""The user's files: fetched, recorded as an archive, and unpacked for the workers."""

import contextlib
import filecmp
import io
import json
import os
import re
import tarfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rljob.api.manifest import ARCHIVE
from rljob.api.spec import Spec
from rljob.api.training import Lora
from rljob.core.bundle import datasets, runs_code, write_tar
from rljob.core.digest import file_digest
from rljob.core.errors import ClassifiedError, Reason
from rljob.core.redact import public_name
from rljob.core.workspace import Workspace
from rljob.store.layout import ADAPTER_CONFIG, ORIGIN
from rljob.task.code import requirements
from rljob.task.code.unpack import unpack
from rljob.task.download import download

FILE_BYTES = 1 << 20
TOTAL_BYTES = 32 << 20
MOST_FILES = 5000
NOT_CODE = (ORIGIN, "pyvenv.cfg", "conda-meta")
"""What marks the folder of a run, or of an installed Python."""
QUOTED_NAME = re.compile(r"""(?<=["'/])[^"'/\n]+(?=["'/])""")
"""A string literal that could be a file's name, or a part of a path in one."""


@dataclass(frozen=True)
class RecordedCode:
    """The user's files, as a run keeps them."""

    archive: bytes
    """To be stored with the run, and given back on a resume."""
    edited: list[str]
    """The files at hand that differ from the archive's, which are what runs."""
    digests: dict[str, str]
    """Of each file that the job may use, in the archive or not, and of each added package."""


def prepare(
    spec: Spec, folder: Path | None, archive: bytes | None, workspace: Workspace
) -> RecordedCode:
    """Fill the workspace, from `archive` if there is one."""
    fetched = workspace.code.with_name("fetched")
    if spec.code and spec.code.url:
        try:
            folder = fetch(spec.code.url, fetched, spec.lora)
        except ClassifiedError:
            if archive is None:
                raise
            folder = None
    elif folder and (folder / ARCHIVE).is_file():
        folder = unpack(folder / ARCHIVE, fetched, f"code.configMap: {ARCHIVE}")
    at_hand = _files(spec, folder) if folder else {}
    if archive is None:
        archive = write_tar(_worth_recording(at_hand))
    workspace.code.mkdir()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(workspace.code, filter="data")
        recorded = {name: workspace.code / name for name in tar.getnames()}
    digests = _digests(
        _in_use(spec, {name: file.path for name, file in at_hand.items()} | recorded)
    )
    edited = []
    if folder:
        kept = [name for name in digests if name in recorded]
        _, differing, gone = filecmp.cmpfiles(folder, workspace.code, kept, shallow=False)
        edited = sorted(differing + gone)
        link_the_rest(folder, workspace.code)
    if spec.code and spec.code.requirements:
        digests |= requirements.install(spec.code.requirements, workspace)
    return RecordedCode(archive, edited, digests)


def fetch(url: str, target: Path, lora: Lora) -> Path:
    """Unpack `code.url` into `target`, and return the folder that has the job's files."""
    file = download(url, target.with_suffix(".archive"), Reason.INVALID_CODE)
    unpack(file, target, f"code.url: {public_name(url)}")
    if lora.in_code and Path(target, lora.init_from or "", ADAPTER_CONFIG).exists():
        return target  # the adapter's folder may be all that it has
    # A repository's archive wraps everything in one folder. A lone package is not such a wrapper.
    top = [path for path in target.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    wrapped = len(top) == 1 and top[0].is_dir() and not (top[0] / "__init__.py").exists()
    return top[0] if wrapped else target


class Found(NamedTuple):
    path: Path
    linked: bool = False
    """Whether it lies in a folder that the user's only links to."""


def _files(spec: Spec, folder: Path) -> dict[str, Found]:
    """The job's files by name. A job that runs no code of its own has only its data."""
    found = list(islice(walk(folder), 10 * MOST_FILES)) if runs_code(spec) else []
    for source in filter(None, (dataset.source for dataset in datasets(spec))):
        path = folder / source
        inside = path.is_relative_to(folder) and ".." not in path.parts
        if inside and "://" not in source and path.is_file():
            found.append(Found(path))
    return {str(file.path.relative_to(folder)): file for file in found}


def _worth_recording(files: dict[str, Found]) -> Iterator[tuple[str, bytes, bool]]:
    """Choose small files, Python first. Behind a link may lie anything, so only Python counts."""
    names = [name for name, file in files.items() if name.endswith(".py") or not file.linked]
    chosen: dict[Path, bytes] = {}
    room = TOTAL_BYTES
    for name in sorted(map(Path, names), key=lambda n: (n.suffix != ".py", len(n.parts), n)):
        path, most = files[str(name)].path, room if name.suffix == ".py" else min(room, FILE_BYTES)
        with contextlib.suppress(OSError):  # unrelated files may come and go
            if len(chosen) < MOST_FILES and path.stat().st_size <= most:
                content = chosen[name] = path.read_bytes()
                room -= len(content)
    for name, content in sorted(chosen.items()):
        yield str(name), content, os.access(files[str(name)].path, os.X_OK)


def _in_use(spec: Spec, files: dict[str, Path]) -> dict[str, Path]:
    """The Python files, and any other whose name or folder's name they or the spec spell out."""
    python = {name: path for name, path in files.items() if name.endswith(".py")}
    runners = filter(None, [spec.environment, spec.agent])
    parts = [*datasets(spec), *spec.rewards, *runners, spec.training.loss]
    fields = "source", "args", "command"
    values = [part.to_dict().get(field) for part in parts for field in fields]
    words = set(QUOTED_NAME.findall(json.dumps(values, ensure_ascii=False)))
    for path in islice(python.values(), MOST_FILES):
        with contextlib.suppress(OSError):
            words.update(QUOTED_NAME.findall(path.read_text(errors="replace")))
    named = {name: path for name, path in files.items() if words.intersection(Path(name).parts)}
    return dict(islice((python | named).items(), MOST_FILES))


def _digests(files: dict[str, Path]) -> dict[str, str]:
    digests = {}
    for name, path in sorted(files.items()):
        with contextlib.suppress(OSError):
            digests[name] = file_digest(path)
    return digests


def walk(folder: Path) -> Iterator[Found]:
    """Readable files, nearest first, and last those behind links to folders.

    Hidden names are left out, a ConfigMap's `..data` too.
    """
    folders, links = deque([folder]), deque[Path]()
    above = {folder.resolve(), *folder.resolve().parents}
    while folders or links:
        linked = not folders
        current = (folders or links).popleft()
        for path in sorted(current.glob("*")):
            if path.name.startswith((".", "__pycache__")) or not os.access(path, os.R_OK):
                continue
            if path.is_file() and path.suffix != ".log":
                yield Found(path, linked)
            elif path.is_dir() and _may_hold_code(path):
                if not path.is_symlink():
                    (links if linked else folders).append(path)
                elif (target := path.resolve()) not in above:  # which would be a loop
                    above.add(target)
                    links.append(path)


def _may_hold_code(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and not any((folder / name).exists() for name in NOT_CODE)


def link_the_rest(folder: Path, copy: Path) -> None:
    """Link to the files that were too big to record, so that the code can still open them."""
    for path in folder.glob("*"):
        twin = copy / path.name
        if twin.is_dir() and path.is_dir():
            link_the_rest(path, twin)
        elif not twin.exists() and path.name != "__pycache__":
            twin.symlink_to(path)
