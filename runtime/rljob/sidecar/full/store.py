"""The full weights of one replica: the version on its disk, and the one in its vLLM."""

import contextlib
import logging
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from rljob.api.wire import Adapter, Notice
from rljob.core.concurrency import Changes
from rljob.core.errors import JobError, Reason
from rljob.sidecar.download import Downloader, DownloadFailed, Withdrawn
from rljob.sidecar.full.engine import SwappingEngine
from rljob.sidecar.full.shards import ModelCopy

log = logging.getLogger(__name__)
MOST_SETBACKS = 3
"""Versions in a row that are withdrawn with no more of their shards here than of an earlier one."""
OUTRUN = Notice(
    reason=Reason.REPLICA_OUTRUN,
    message="new versions come faster than it fetches them, so it gets only some, and late. "
    "Give it a faster network or disk, or shrink the patches with bfloat16 or a lower "
    "training.learningRate",
)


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
        self._most_shards = self._setbacks = 0

    @property
    def outrun(self) -> bool:
        """Whether it gets no nearer to the newest version, and needs one to be kept for it."""
        return self._setbacks >= MOST_SETBACKS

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
            if isinstance(problem, Withdrawn):
                here = len(self.digests & {shard.digest for shard in model.shards or ()})
                self._setbacks = 0 if here > self._most_shards else self._setbacks + 1
                self._most_shards = max(here, self._most_shards)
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
        self._most_shards = self._setbacks = 0
        self.offer(None)
