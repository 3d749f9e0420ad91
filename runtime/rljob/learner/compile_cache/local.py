"""The folder on this computer in which Inductor and Triton cache, and archives of it.

`torch.compiler.save_cache_artifacts` would miss the Triton kernels that Inductor has not written,
such as fla-core's, and their tuning. Both libraries name their entries by content and by GPU.
"""

import contextlib
import fcntl
import io
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

from rljob.api.limits import MIB
from rljob.core.digest import digest, file_digest

log = logging.getLogger(__name__)

VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
TAG = "TORCH_COMPILE_CACHE_KEY_TAG"
"""Part of torch's keys. They ignore an operator's own backward pass, so ours names our source."""
SOURCE = Path(__file__).parents[1]
ARCHIVE_BYTES = 1024 * MIB
"""The most that an archive holds, before compression."""
FOLDER_BYTES = 8192 * MIB
"""Beyond this, `rljob run` empties the folder. In a pod it ends with the pod."""
NEEDLESS = re.compile(r".*\.(lock|tmp|source|ttir|ttgir|llir|ptx)|.*/tmp\.pid_.*")
"""Locks, drafts, and the stages on Triton's way to a binary, which are most of its bytes."""
TRITON_INDEX = "__grp__"
"""How the file begins that tells Triton that a kernel is whole."""

Listing = dict[str, tuple[int, float]]
"""The size and time of files, by their path in the folder."""


def folder() -> Path:
    """The same path in every pod, as it must be: entries refer to each other by absolute paths."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(caches, "rljob", "compiled").absolute()


def use() -> None:
    """Have this process cache there, unless the user names other folders. Call it before torch."""
    source = digest([file_digest(file) for file in sorted(SOURCE.rglob("*.py"))])
    os.environ[TAG] = os.environ.get(TAG, "") + source
    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
    if os.access(folder(), os.W_OK):
        for variable, name in VARIABLES.items():
            os.environ.setdefault(variable, str(folder() / name))


def listing(since: float = 0) -> Listing:
    """The files worth keeping that were written after a time."""
    return {
        name: stamp
        for name, stamp in _files()
        if stamp[1] >= since and not NEEDLESS.fullmatch(name)
    }


def pack(files: Listing) -> bytes | None:
    """An archive of these files, unless there are none, or they are too large."""
    if (size := sum(size for size, _ in files.values())) > ARCHIVE_BYTES:
        log.warning("The compilation cache has %d MiB, which is too much to copy", size // MIB)
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in _indices_last(files):
            archive.writestr(name, (folder() / name).read_bytes())
    return buffer.getvalue() if files else None


def unpack(data: bytes) -> None:
    """Add the files that the folder lacks. They are code, so `data` must be from `pack`."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            if not (file := folder() / name).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                draft = file.with_name(f".{os.getpid()}.tmp")
                draft.write_bytes(archive.read(name))
                draft.replace(file)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Keep other runs from emptying the folder. First empty it, if it is too large and unused."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder().parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(folder().with_suffix(".lock").open("w+"))
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if sum(size for _, (size, _) in _files()) > FOLDER_BYTES:
                    shutil.rmtree(folder(), ignore_errors=True)
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield


def _files() -> Iterator[tuple[str, tuple[int, float]]]:
    root = folder()
    for parent, _, names in os.walk(root):
        prefix = Path(parent).relative_to(root)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a draft
                stat = Path(parent, name).stat()
                yield str(prefix / name), (stat.st_size, stat.st_mtime)


def _indices_last(names: Collection[str]) -> list[str]:
    """So that a disk that fills up midway leaves kernels that are whole or absent."""
    return sorted(names, key=lambda name: (TRITON_INDEX in name, name))
