"""The full weights of one replica: the version on its disk, and the one in its vLLM."""

import contextlib
import logging
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from rljob.api.wire import Adapter
from rljob.core.concurrency import Changes
from rljob.core.errors import JobError
from rljob.sidecar.download import Downloader, DownloadFailed
from rljob.sidecar.full.engine import SwappingEngine
from rljob.sidecar.full.shards import ModelCopy

log = logging.getLogger(__name__)


class ModelStore:
    """Stands where `AdapterStore` does with LoRA. Only one task may stage and swap."""

    unused: Iterable[str] = ()

    def __init__(
        self, root: Path, downloader: Downloader, engine: SwappingEngine, changes: Changes
    ) -> None:
        self._copy, self._engine = ModelCopy(root, downloader, changes), engine
        self._metrics, self._changes = downloader.metrics, changes
        self.loaded: dict[str, Adapter] = {}
        """What vLLM holds, by name: nothing of ours yet, or one version."""
        self.staged: str | None = None
        """The version that is whole on disk, and waits for its swap."""
        self.pause_seconds: float | None = None
        """Of the last swap."""

    @property
    def serving(self) -> dict[str, Adapter]:
        return self.loaded

    @property
    def digests(self) -> set[str]:
        return self._copy.digests

    def path(self, digest: str) -> Path | None:
        return self._copy.path(digest)

    def lease(self, name: str) -> AbstractContextManager[None]:
        """Requests go on through a swap, so they hold nothing back."""
        return contextlib.nullcontext()

    async def sweep(self, keep: Iterable[Adapter]) -> None:
        """Nothing is left to remove: each file goes when it is replaced."""

    async def clear(self) -> None:
        """Take up an engine that may hold anything, even half a swap. Our own files stay good."""
        self.staged = None
        await self._engine.reset()

    async def stage(self, model: Adapter) -> None:
        """Bring the copy on disk to this version, while vLLM serves."""
        began = time.monotonic()
        try:
            await self._copy.become(model.shards or [])
        except DownloadFailed as problem:
            raise DownloadFailed(f"cannot fetch {model.name}: {problem}") from problem
        seconds = time.monotonic() - began
        self._metrics.stage_seconds.observe(seconds)
        log.info("%s: fetch and patch %.2f s", model.name, seconds)

    def offer(self, model: Adapter | None) -> None:
        """Ask the coordinator for a turn to swap to this staged version, or stop asking."""
        self.staged = model.name if model else None
        self._changes.notify()

    async def swap(self, model: Adapter) -> None:
        """Make vLLM serve the version that has just been staged."""
        if any(held.digest == model.digest for held in self.loaded.values()):
            await self._engine.relabel(model)
            self.pause_seconds = 0
        else:
            try:
                self.pause_seconds = await self._engine.swap(model, self._copy.folder)
            except JobError:
                self._copy.forget()  # the files may be damaged
                raise
            self._metrics.pause_seconds.observe(self.pause_seconds)
            log.info("%s: pause %.2f s", model.name, self.pause_seconds)
        self.loaded = {model.name: model}
        self.offer(None)
