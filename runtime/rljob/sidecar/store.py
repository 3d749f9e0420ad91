"""The adapters of one replica: on its disk, in its vLLM, and in use."""

import asyncio
import contextlib
import hashlib
import json
import shutil
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.api.wire import Adapter
from rljob.concurrency import Changes
from rljob.sidecar.engine import Engine

Download = Callable[[Adapter], AsyncGenerator[bytes, None]]


class DownloadFailed(Exception):
    pass


@dataclass
class Entry:
    adapter: Adapter
    retired: bool = False
    users: int = 0


class Store:
    """Only one task may add and remove. Any may hold a lease."""

    def __init__(self, folder: Path, engine: Engine, download: Download, changes: Changes) -> None:
        self._folder, self._engine, self._download = folder, engine, download
        self._changes = changes
        self._entries: dict[str, Entry] = {}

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
        for path in self._folder.iterdir():
            if path.is_dir():
                await asyncio.to_thread(shutil.rmtree, path)

    async def add(self, adapter: Adapter) -> None:
        if adapter.name not in self._entries:
            folder = self._folder / adapter.name
            await self._fetch(adapter, folder)
            await self._engine.load(adapter, folder)
            self._entries[adapter.name] = Entry(adapter)
        self._entries[adapter.name].retired = False

    def retire(self, name: str) -> None:
        """Take no new requests for it."""
        self._entries[name].retired = True

    async def sweep(self) -> None:
        """Files go last: vLLM dies if a request needs an adapter whose files are gone."""
        for name in self.unused:
            del self._entries[name]
            await self._engine.unload(name)
            await asyncio.to_thread(shutil.rmtree, self._folder / name)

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

    async def _fetch(self, adapter: Adapter, folder: Path) -> None:
        digest = hashlib.sha256()
        try:
            folder.mkdir(exist_ok=True)
            (folder / "adapter_config.json").write_text(json.dumps(adapter.config))
            with (folder / "adapter_model.safetensors").open("wb") as file:

                def keep(chunk: bytes) -> None:
                    digest.update(chunk)
                    file.write(chunk)

                async with contextlib.aclosing(self._download(adapter)) as chunks:
                    async for chunk in chunks:
                        await asyncio.to_thread(keep, chunk)
            if digest.hexdigest() != adapter.digest:
                raise DownloadFailed("what arrived does not match its digest")
        except (DownloadFailed, OSError) as problem:
            shutil.rmtree(folder, ignore_errors=True)
            raise DownloadFailed(f"cannot fetch adapter {adapter.name}: {problem}") from problem
