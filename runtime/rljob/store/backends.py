"""A run's folder, on a disk or in an object store. Every call blocks: use a thread."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rljob.core.errors import Reason, fail_as
from rljob.store.layout import DRAFTS


class Backend:
    """An object store, where one file appears whole or not at all, but a folder does not."""

    whole_folders = False

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self._fs, self._root = fs, root.rstrip("/")

    def names(self, folder: str) -> list[str]:
        try:
            paths = self._call("ls", self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._call("cat_file", self._path(name)))
        except FileNotFoundError:
            return None

    def download(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._call("get_file", self._path(name), str(target))

    def write(self, name: str, data: bytes) -> None:
        self._call("pipe_file", self._path(name), data)

    def extend(self, name: str, source: Path) -> None:
        """Bring a copy of a growing file up to date."""
        self._call("put_file", str(source), self._path(name))

    def put_folder(self, name: str, source: Path, *, last: str) -> None:
        """Upload a folder, which counts as present once it has the file `last`."""
        self.remove_folder(name, first=last)
        for file in sorted(files(source), key=lambda file: file == last):
            self._call("put_file", str(source / file), self._path(f"{name}/{file}"))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm", self._path(name), recursive=True)

    def remove_folder(self, name: str, *, first: str) -> None:
        self.remove(f"{name}/{first}")
        self.remove(name)

    def _call(self, method: str, *args: object, **options: object) -> Any:
        """Call fsspec, and turn each store's own exception for an outage into an OSError."""
        try:
            return getattr(self._fs, method)(*args, **options)
        except OSError:
            raise
        except Exception as problem:
            raise ConnectionError(f"the storage does not answer: {problem}") from problem

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class DiskBackend(Backend):
    """A folder on a disk, where each write goes to a draft, is synced, and is then renamed."""

    whole_folders = True

    def write(self, name: str, data: bytes) -> None:
        draft = self._draft(name)
        try:
            draft.write_bytes(data)
            _sync(draft)
            self._publish(draft, name)
        finally:
            draft.unlink(missing_ok=True)

    def extend(self, name: str, source: Path) -> None:
        with source.open("rb") as new, Path(self._path(name)).open("ab") as old:
            new.seek(old.tell())
            shutil.copyfileobj(new, old)

    def put_folder(self, name: str, source: Path, *, last: str) -> None:
        draft = self._draft(name)
        try:
            for file in files(source):
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                _sync(shutil.copyfile(source / file, draft / file))
            for folder, _, _ in os.walk(draft):
                _sync(Path(folder))
            self.remove_folder(name, first=last)
            self._publish(draft, name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def remove_folder(self, name: str, *, first: str) -> None:
        if (folder := Path(self._path(name))).exists():
            shutil.rmtree(folder.rename(self._draft(f"{name}.old")))

    def _draft(self, name: str) -> Path:
        folder = Path(self._path(DRAFTS))
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name.replace("/", "-")

    def _publish(self, draft: Path, name: str) -> None:
        target = Path(self._path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
        _sync(target.parent)


def open_backend(location: str, field: str) -> Backend:
    """Open a path or URL. `field` is the part of the spec to blame if that fails."""
    options = {"use_listings_cache": False} if "://" in location else {}
    failure = f"{field}: cannot open {location}"
    with fail_as(Reason.INVALID_STORAGE, failure, ValueError, ImportError):
        fs, root = fsspec.url_to_fs(location, **options)
    return DiskBackend(fs, root) if isinstance(fs, LocalFileSystem) else Backend(fs, root)


def files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
