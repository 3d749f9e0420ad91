"""A copy of a run's small files that is cheap to keep up to date."""

import fnmatch
import posixpath
from collections.abc import Iterable

from rljob.store.reader import FolderReader

OVERLAP = 4096
"""The bytes that are read again, to tell a file that has grown from one that was rewritten."""


class Mirror:
    """The contents of the files that match some patterns. `update` reads only what changed."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = tuple(patterns)
        self._stamps: dict[str, str] = {}
        self.files: dict[str, bytes] = {}

    def update(self, folder: FolderReader) -> None:
        stamps = {
            path: stamp
            for parent in sorted({posixpath.dirname(pattern) for pattern in self._patterns})
            for name, stamp in folder.stamps(parent).items()
            if self._wanted(path := posixpath.join(parent, name))
        }
        files = {}
        for path, stamp in sorted(stamps.items()):
            known = self.files.get(path)
            fresh = known is not None and stamp == self._stamps.get(path)
            if (content := known if fresh else _fetch(folder, path, known or b"")) is not None:
                files[path] = content
        self.files, self._stamps = files, stamps

    def _wanted(self, path: str) -> bool:
        return any(fnmatch.fnmatchcase(path, pattern) for pattern in self._patterns)


def _fetch(folder: FolderReader, path: str, known: bytes) -> bytes | None:
    if path.endswith(".jsonl") and (start := len(known) - OVERLAP) > 0:
        tail = folder.read(path, start) or b""
        if len(tail) > OVERLAP and tail.startswith(known[start:]):
            return known + tail[OVERLAP:]
    return folder.read(path)
