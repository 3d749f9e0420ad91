"""Reads a run's folder, in this process or as a program in a pod.

The program is sent as text, so it depends on no release of ours: it uses only the standard library,
and fsspec for a URL. Each line of input is a request, and its answer is a series of frames.
"""

import json
import os
import signal
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import NamedTuple

FRAME = struct.Struct(">cI")
"""A frame's header: its kind, and the length of its payload."""
DATA, END, MISSING, FAILED = b"D", b"E", b"M", b"F"
CHUNK_BYTES = 1 << 20
BLOCK_BYTES = 16 * CHUNK_BYTES
IDLE_SECONDS = 300
STAMP = ("size", "ETag", "etag", "generation", "LastModified", "mtime")


class StoredFile(NamedTuple):
    size: int
    stamp: str
    """A text that changes when the file does."""
    modified: float = 0
    """The Unix time of that change, on a disk."""


class FolderReader:
    """Reads a folder on a disk. Faults are OSErrors."""

    def __init__(self, root: str) -> None:
        self._root = root

    def stamps(self, folder: str) -> dict[str, str]:
        """The names in a folder, each with a text that changes when the file does."""
        found = {}
        for path in Path(self._root, folder).glob("*"):
            try:
                stat = path.stat()
            except FileNotFoundError:
                continue
            found[path.name] = f"{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}"
        return found

    def files(self, below: str) -> dict[str, StoredFile]:
        """The plain files at or below a path, by their paths. No link is followed."""
        found, pending = {}, [below]
        while pending:
            path = Path(self._root, name := pending.pop())
            try:
                stat = path.lstat() if name else path.stat()
                if S_ISDIR(stat.st_mode):
                    pending += [str(Path(name, child.name)) for child in path.iterdir()]
            except FileNotFoundError:
                continue
            if S_ISREG(stat.st_mode):
                stamp = f"{stat.st_size}-{stat.st_mtime_ns}"
                found[name] = StoredFile(stat.st_size, stamp, stat.st_mtime)
        return found

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        with Path(self._root, name).open("rb") as file:
            file.seek(start)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def read(self, name: str, start: int = 0) -> bytes | None:
        try:
            return b"".join(self.chunks(name, start))
        except FileNotFoundError:
            return None


class BucketReader(FolderReader):
    """Reads a folder in an object store, and turns its library's exceptions into OSErrors."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, self._root = fsspec.url_to_fs(url.rstrip("/"), use_listings_cache=False)

    def stamps(self, folder: str) -> dict[str, str]:
        try:
            entries = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=True)
        except FileNotFoundError:
            return {}
        except Exception as problem:
            raise OSError(str(problem)) from problem
        return {Path(one["name"]).name: str([one.get(key) for key in STAMP]) for one in entries}

    def files(self, below: str) -> dict[str, StoredFile]:
        try:
            entries = self._fs.find(f"{self._root}/{below}".rstrip("/"), detail=True)
            if isinstance(entries, list):  # as adlfs answers for a file
                entries = {name: self._fs.info(name) for name in entries}
        except FileNotFoundError:
            return {}
        except Exception as problem:
            raise OSError(str(problem)) from problem
        return {
            name[len(self._root) + 1 :]: StoredFile(one["size"], str([one.get(k) for k in STAMP]))
            for name, one in entries.items()
            if one["type"] == "file" and not name.endswith("/")
        }

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        path = f"{self._root}/{name}"
        try:
            with self._fs.open(path, "rb", block_size=BLOCK_BYTES) as file:
                if not start and file.size <= BLOCK_BYTES:
                    # It may have been replaced since it was opened, and have another size.
                    yield self._fs.cat_file(path)
                    return
                file.seek(start)
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
        except FileNotFoundError:
            raise
        except Exception as problem:
            raise OSError(str(problem)) from problem


def open_folder(location: str) -> FolderReader:
    return BucketReader(location) if "://" in location else FolderReader(location)


def serve(location: str) -> None:
    import fcntl

    # The client that wrote the run, and not the one that gcsfs would choose, which needs gRPC.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")

    def send(kind: bytes, payload: bytes = b"") -> None:
        signal.alarm(IDLE_SECONDS)  # ends us, should the caller vanish with its connection open
        sys.stdout.buffer.write(FRAME.pack(kind, len(payload)) + payload)
        sys.stdout.buffer.flush()

    fcntl.flock(os.open("/", os.O_RDONLY), fcntl.LOCK_SH)  # a reader pod stays while this is held
    folder = open_folder(location)
    send(END)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if "folder" in request:
                send(DATA, json.dumps(folder.stamps(request["folder"])).encode())
            elif "below" in request:
                send(DATA, json.dumps(folder.files(request["below"])).encode())
            else:
                for chunk in folder.chunks(request["name"], request["start"]):
                    send(DATA, chunk)
        except FileNotFoundError:
            send(MISSING)
        except OSError as problem:
            send(FAILED, str(problem).encode(errors="replace"))
        else:
            send(END)


if __name__ == "__main__":
    serve(sys.argv[1])
