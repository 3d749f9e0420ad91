"""The adapters of one replica: in its vLLM, and in use."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rljob.api.wire import Adapter
from rljob.core.concurrency import Changes
from rljob.sidecar.engine import Engine
from rljob.sidecar.files import AdapterFiles
from rljob.sidecar.metrics import SidecarMetrics

log = logging.getLogger(__name__)


@dataclass
class LoadedAdapter:
    adapter: Adapter
    retired: bool = False
    users: int = 0


class AdapterStore:
    """Only one task may add and remove. Any may hold a lease."""

    def __init__(
        self, files: AdapterFiles, engine: Engine, metrics: SidecarMetrics, changes: Changes
    ) -> None:
        self._files, self._engine, self._metrics, self._changes = files, engine, metrics, changes
        self._entries: dict[str, LoadedAdapter] = {}

    @property
    def loaded(self) -> set[str]:
        return set(self._entries)

    @property
    def serving(self) -> dict[str, Adapter]:
        return {name: entry.adapter for name, entry in self._entries.items() if not entry.retired}

    @property
    def unused(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.retired and not entry.users]

    def forget(self) -> None:
        self._entries = {}

    async def clear(self) -> None:
        """Remove whatever an earlier sidecar or engine left behind."""
        for name in await self._engine.adapters():
            await self._engine.unload(name)
        await self._files.clear()

    async def add(self, adapter: Adapter) -> None:
        if adapter.name not in self._entries:
            asked = time.monotonic()
            folder = await self._files.fetch(adapter)
            began = time.monotonic()
            await self._engine.load(adapter, folder)
            seconds = time.monotonic() - began
            self._metrics.load_seconds.observe(seconds)
            log.info("%s: fetch %.2f s, load %.2f s", adapter.name, began - asked, seconds)
            self._entries[adapter.name] = LoadedAdapter(adapter)
        self._entries[adapter.name].retired = False

    def retire(self, name: str) -> None:
        """Take no new requests for it."""
        self._entries[name].retired = True

    async def sweep(self, keep: Iterable[Adapter]) -> None:
        """Unload what is retired and unused. The files of `keep` stay, for peers."""
        for name in self.unused:
            del self._entries[name]
            await self._engine.unload(name)
        # Files go last: vLLM dies if a request needs an adapter whose files are gone.
        await self._files.keep_only(self.loaded | {adapter.name for adapter in keep})

    @contextlib.contextmanager
    def lease(self, name: str) -> Iterator[None]:
        entry = self._entries[name]
        entry.users += 1
        try:
            yield
        finally:
            entry.users -= 1
            if entry.retired and not entry.users:
                self._changes.notify()
