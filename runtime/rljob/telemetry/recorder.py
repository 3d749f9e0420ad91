"""Writes each step's history and checkpoint, in order and off the learner's path."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rljob.api.spec import Spec
from rljob.coordinator.context import Context
from rljob.coordinator.monitor import Monitor
from rljob.coordinator.scheduler import Batch
from rljob.store.checkpoints import CheckpointState
from rljob.store.folder import METRICS, OUTCOMES, ROLLOUTS, RunFolder, step_file
from rljob.telemetry import highlights, records
from rljob.telemetry.bottleneck import Waits

log = logging.getLogger(__name__)
BACKLOG = 4
PATIENCE_SECONDS = 12
CHECKPOINT_FAILED = "CheckpointFailed"


@dataclass(frozen=True)
class StepRecord:
    batch: Batch
    metrics: dict[str, Any]
    synced: asyncio.Future[None]
    """Adds `syncSeconds` to the metrics."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    """With the learner's files."""
    state: CheckpointState
    final: bool = False


class Recorder:
    """A storage fault does not stop training. It shows on the status until a write succeeds."""

    def __init__(
        self,
        context: Context,
        folder: RunFolder,
        monitor: Monitor,
        protected: Callable[[], Collection[int]],
    ) -> None:
        """`protected` gives the steps whose checkpoints must be kept, however old."""
        self._context, self._folder, self._monitor = context, folder, monitor
        self._protected = protected
        self._queue: asyncio.Queue[StepRecord | Snapshot] = asyncio.Queue()
        self._hurried_at = 0
        self._hurried: asyncio.Future[None] = asyncio.Future()
        self._writing, self._writing_seconds = False, 0.0

    def add(self, item: StepRecord | Snapshot) -> None:
        if isinstance(item, StepRecord):
            self._monitor.observe(item.metrics)  # the status does not wait for storage
        self._queue.put_nowait(item)

    async def keep_up(self, waits: Waits) -> None:
        """Hold training back while storage is far behind."""
        if self._queue.qsize() > BACKLOG:
            since, before = time.monotonic(), self._writing_seconds
            await self.flush()
            seconds = time.monotonic() - since
            waits.storage = min(seconds, self._writing_seconds - before)
            waits.inference += seconds - waits.storage  # records wait for `synced` too

    def hurry(self, step: int) -> None:
        """Time is short: leave out waiting checkpoints that the one of `step` makes needless."""
        self._hurried_at = step
        self._hurried.cancel()  # nor does any record wait for `synced`

    async def flush(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._queue.join(), PATIENCE_SECONDS)
                return self._context.release("StorageSlow")
            except TimeoutError:
                if self._writing:
                    message = "waiting for the storage to take what was written"
                    self._context.hold("StorageSlow", message)

    async def run(self) -> NoReturn:
        while True:
            item = await self._queue.get()
            if isinstance(item, StepRecord):
                await asyncio.wait([item.synced, self._hurried], return_when="FIRST_COMPLETED")
                item.metrics.setdefault("syncSeconds", None)
            self._writing, since = True, time.monotonic()
            await (self._step(item) if isinstance(item, StepRecord) else self._checkpoint(item))
            self._writing = False
            self._writing_seconds += time.monotonic() - since
            self._queue.task_done()

    async def keep_spec(self, written: Spec) -> NoReturn:
        """Rewrite the run's copy of the spec whenever new settings apply."""
        context = self._context

        def changed() -> bool:
            return context.spec is not written

        while True:
            await context.changes.until(changed)
            try:
                await asyncio.to_thread(self._folder.write_spec, spec := context.spec)
                written = spec
            except OSError:  # the steps' own writes report it
                await asyncio.sleep(PATIENCE_SECONDS)

    async def _step(self, record: StepRecord) -> None:
        batch, line = record.batch, record.metrics
        lines = {METRICS: records.encode(line), OUTCOMES: records.outcomes(batch)}
        await asyncio.to_thread(self._folder.append, lines)
        extremes = await asyncio.to_thread(highlights.extremes, batch)
        await asyncio.to_thread(self._folder.add_samples, batch.step, extremes)
        log.info("step %d: reward %.3f in %.1f s", batch.step, line["reward"], line["stepSeconds"])
        files = {}
        if self._context.spec.output.save_rollouts:
            name = step_file(ROLLOUTS, batch.step, "jsonl")
            files[name] = await asyncio.to_thread(records.rollouts, batch)
        try:
            await asyncio.to_thread(self._folder.flush, files)
        except OSError as problem:
            self._context.hold("StorageFailing", f"cannot write the history: {problem}")
        else:
            self._context.release("StorageFailing")

    async def _checkpoint(self, snapshot: Snapshot) -> None:
        step, keep = snapshot.state.step, self._context.spec.checkpoint.keep
        try:
            if step < self._hurried_at and step not in self._protected():
                return
            if self._monitor.checkpoint != step:
                await asyncio.to_thread(self._folder.save, snapshot.folder, snapshot.state)
                self._monitor.checkpoint = step
            await asyncio.to_thread(self._folder.prune, keep, self._protected())
            if snapshot.final:
                await asyncio.to_thread(self._folder.finish, snapshot.folder)
        except OSError as problem:
            if snapshot.final:
                raise
            message = f"step {step} was not saved: {problem}. Check the storage's space and health"
            self._context.hold(CHECKPOINT_FAILED, message)
        else:
            self._context.release(CHECKPOINT_FAILED)
        finally:
            await asyncio.to_thread(shutil.rmtree, snapshot.folder)
