"""The adapters on a replica's disk, where its vLLM and its peers read them."""

import functools
import json
import shutil
from collections.abc import Collection
from pathlib import Path

from rljob.api.wire import Adapter
from rljob.core.concurrency import Changes, whole_in_thread
from rljob.sidecar.download import Downloader, DownloadFailed
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS


class AdapterFiles:
    """Only one task may fetch and remove."""

    def __init__(self, root: Path, downloader: Downloader, changes: Changes) -> None:
        self._root, self._downloader, self._changes = root, downloader, changes
        self.whole: dict[str, Adapter] = {}
        """By name, those whose digest has been checked."""

    async def fetch(self, adapter: Adapter) -> Path:
        """The adapter's folder, in PEFT's format."""
        folder = self._root / adapter.name
        if adapter.name in self.whole:
            return folder
        try:
            folder.mkdir(exist_ok=True)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))
            await self._downloader.fetch(adapter, folder / ADAPTER_WEIGHTS)
        except (DownloadFailed, OSError) as problem:
            await _remove(folder)
            raise DownloadFailed(f"cannot fetch adapter {adapter.name}: {problem}") from problem
        self.whole[adapter.name] = adapter
        self._changes.notify()
        return folder

    def path(self, digest: str) -> Path | None:
        """Where the weights with this digest are. No file is ever written twice."""
        names = (name for name, adapter in self.whole.items() if adapter.digest == digest)
        return next((self._root / name / ADAPTER_WEIGHTS for name in names), None)

    async def keep_only(self, names: Collection[str]) -> None:
        for name in self.whole.keys() - names:
            del self.whole[name]
            await _remove(self._root / name)

    async def clear(self) -> None:
        self.whole = {}
        self._changes.notify()
        for path in self._root.iterdir():
            if path.is_dir():
                await _remove(path)


async def _remove(folder: Path) -> None:
    # On NFS a folder cannot go while a peer has its file open. The file still does, afterwards.
    await whole_in_thread(functools.partial(shutil.rmtree, folder, ignore_errors=True))
