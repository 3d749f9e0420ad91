"""The adapters of one replica: on its disk for vLLM and peers to read, loaded, and in use."""

import contextlib
import functools
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.api.wire import Adapter
from rljob.core.concurrency import Changes, whole_in_thread
from rljob.core.errors import JobError, Reason, TransientError
from rljob.sidecar.download import Downloader, DownloadFailed
from rljob.sidecar.engine import Engine
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS

log = logging.getLogger(__name__)


class LoadFailed(TransientError):
    """vLLM did not take an adapter."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.ADAPTER_LOAD_FAILING, message)


@dataclass
class LoadedAdapter:
    adapter: Adapter
    retired: bool = False
    users: int = 0


class AdapterStore:
    """Downloads, loads and removes adapters. Only one task may do so; any may hold a lease.

    That task may `add` several side by side, once it has fetched them.
    """

    def __init__(
        self, root: Path, downloader: Downloader, engine: Engine, changes: Changes
    ) -> None:
        self._root, self._downloader = root, downloader
        self._engine, self._changes = engine, changes
        self.on_disk: dict[str, Adapter] = {}
        """The adapters whose files are whole and checked, by name."""
        self.loaded: dict[str, LoadedAdapter] = {}

    @property
    def serving(self) -> dict[str, Adapter]:
        return {name: entry.adapter for name, entry in self.loaded.items() if not entry.retired}

    @property
    def unused(self) -> list[str]:
        return [name for name, entry in self.loaded.items() if entry.retired and not entry.users]

    @property
    def digests(self) -> set[str]:
        return {adapter.digest for adapter in self.on_disk.values()}

    def path(self, digest: str) -> Path | None:
        """Where the weights with this digest are. No file is ever written twice."""
        names = (name for name, adapter in self.on_disk.items() if adapter.digest == digest)
        return next((self._root / name / ADAPTER_WEIGHTS for name in names), None)

    async def clear(self) -> None:
        """Remove whatever an earlier sidecar or engine left behind."""
        for name in await self._engine.adapters():
            await self._engine.unload(name)
        self.on_disk = {}
        self._changes.notify()
        for path in filter(Path.is_dir, self._root.iterdir()):
            await _remove(path)

    async def fetch(self, adapters: Iterable[Adapter]) -> None:
        """Download these in turn, which the coordinator counts on when it shares out peers."""
        for adapter in adapters:
            if adapter.name not in self.on_disk:
                await self._fetch(adapter, self._root / adapter.name)

    async def add(self, adapter: Adapter) -> None:
        if adapter.name not in self.loaded:
            asked, folder = time.monotonic(), self._root / adapter.name
            await self.fetch([adapter])
            began = time.monotonic()
            await self._load(adapter, folder)
            seconds = time.monotonic() - began
            self._downloader.metrics.load_seconds.observe(seconds)
            log.info("%s: fetch %.2f s, load %.2f s", adapter.name, began - asked, seconds)
            self.loaded[adapter.name] = LoadedAdapter(adapter)
        self.loaded[adapter.name].retired = False

    def retire(self, name: str) -> None:
        """Take no new requests for an adapter."""
        self.loaded[name].retired = True

    async def sweep(self, keep: Iterable[Adapter]) -> None:
        """Unload what is retired and unused. The files of `keep` stay, for peers."""
        for name in self.unused:
            del self.loaded[name]
            await self._engine.unload(name)
        # Files go last: vLLM dies if a request needs an adapter whose files are gone.
        for name in self.on_disk.keys() - self.loaded - {adapter.name for adapter in keep}:
            del self.on_disk[name]
            await _remove(self._root / name)

    @contextlib.contextmanager
    def lease(self, name: str) -> Iterator[None]:
        entry = self.loaded[name]
        entry.users += 1
        try:
            yield
        finally:
            entry.users -= 1
            if entry.retired and not entry.users:
                self._changes.notify()

    async def _load(self, adapter: Adapter, folder: Path) -> None:
        try:
            await self._engine.load(adapter, folder)
        except JobError as refusal:
            # The next try starts afresh: the files may be damaged, or vLLM may hold half of it.
            await self._engine.unload(adapter.name)
            del self.on_disk[adapter.name]
            await _remove(folder)
            raise LoadFailed(f"cannot load adapter {adapter.name}: {refusal}") from None

    async def _fetch(self, adapter: Adapter, folder: Path) -> None:
        try:
            folder.mkdir(exist_ok=True)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))
            await self._downloader.fetch(adapter, folder / ADAPTER_WEIGHTS)
        except (DownloadFailed, OSError) as problem:
            await _remove(folder)
            raise DownloadFailed(f"cannot fetch adapter {adapter.name}: {problem}") from problem
        self.on_disk[adapter.name] = adapter
        self._changes.notify()


async def _remove(folder: Path) -> None:
    # On NFS a folder cannot go while a peer has its file open. The file still does, afterwards.
    await whole_in_thread(functools.partial(shutil.rmtree, folder, ignore_errors=True))
