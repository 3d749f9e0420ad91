"""Writes each step's history and checkpoint, in order and off the learner's path."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rljob.api.reasons import Reason
from rljob.core.notices import Notices
from rljob.core.types import Batch
from rljob.store.checkpoints import CheckpointState
from rljob.store.folder import RunFolder
from rljob.store.layout import METRICS, rollouts_file
from rljob.telemetry import highlights, records
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.history import StepHistory

log = logging.getLogger(__name__)
BACKLOG = 4
PATIENCE_SECONDS = 12


@dataclass(frozen=True)
class StepRecord:
    batch: Batch
    metrics: dict[str, Any]
    synced: asyncio.Future[None]
    """Adds `syncSeconds` to the metrics."""
    save_rollouts: bool


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint to be stored, whose learner's files are in `folder`."""

    folder: Path
    state: CheckpointState
    keep: int
    """How many of the newest checkpoints are to stay."""
    final: bool = False


class Recorder:
    """Queues what is to be written. A storage fault is shown, and does not stop training."""

    def __init__(
        self,
        folder: RunFolder,
        history: StepHistory,
        notices: Notices,
        protected: Callable[[], Collection[int]],
    ) -> None:
        """`protected` gives the steps whose checkpoints must be kept, however old."""
        self._folder, self._history, self._notices = folder, history, notices
        self._protected = protected
        self._queue: asyncio.Queue[StepRecord | Snapshot] = asyncio.Queue()
        self._hurried_at = 0
        self._hurried: asyncio.Future[None] = asyncio.Future()
        self._writing, self._writing_seconds = False, 0.0

    async def resume(self, step: int, *, own: bool) -> None:
        """Show the restored checkpoint's last step. `own` says that it is one of this run's."""
        metrics = await asyncio.to_thread((self._folder.restored / METRICS).read_bytes)
        self._history.lines.append(json.loads(metrics.splitlines()[-1]))
        self._history.checkpoint = step if own else None

    def begin(self) -> None:
        """Note that training can go on from now."""
        self._history.stepped_at = self._history.stepped_at or time.time()

    def add(self, item: StepRecord | Snapshot) -> None:
        if isinstance(item, StepRecord):
            self._history.add(item.metrics)  # the status does not wait for storage
        self._queue.put_nowait(item)

    async def keep_up(self, waits: Waits) -> None:
        """Hold training back while storage is far behind."""
        if self._queue.qsize() > BACKLOG:
            since, before = time.monotonic(), self._writing_seconds
            await self.flush()
            seconds = time.monotonic() - since
            waits.storage = min(seconds, self._writing_seconds - before)
            waits.inference += seconds - waits.storage  # records wait for `synced` too

    @property
    def failed_to_save(self) -> bool:
        return Reason.CHECKPOINT_FAILED in self._notices.holdups

    def hurry(self, step: int) -> None:
        """Leave out the waiting checkpoints that the one of `step` makes needless."""
        self._hurried_at = step
        self._hurried.cancel()  # nor does any record wait for `synced`

    async def flush(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._queue.join(), PATIENCE_SECONDS)
                return self._notices.release(Reason.STORAGE_SLOW)
            except TimeoutError:
                if self._writing:
                    message = "waiting for the storage to take what was written"
                    self._notices.hold(Reason.STORAGE_SLOW, message)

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

    async def _step(self, record: StepRecord) -> None:
        batch, line, folder = record.batch, record.metrics, self._folder

        def write() -> None:
            outcomes, samples = records.outcomes(batch), highlights.extremes(batch)
            folder.add_step(batch.step, records.encode(line), outcomes, samples)

        await asyncio.to_thread(write)
        log.info("step %d: reward %.3f in %.1f s", batch.step, line["reward"], line["stepSeconds"])
        try:
            await asyncio.to_thread(folder.flush)
            if record.save_rollouts:
                rollouts = await asyncio.to_thread(records.rollouts, batch)
                await asyncio.to_thread(folder.write, rollouts_file(batch.step), rollouts)
        except OSError as problem:
            self._notices.hold(Reason.STORAGE_FAILING, f"cannot write the history: {problem}")
        else:
            self._notices.release(Reason.STORAGE_FAILING)

    async def _checkpoint(self, snapshot: Snapshot) -> None:
        step = snapshot.state.step
        try:
            if step < self._hurried_at and step not in self._protected():
                return
            if self._history.checkpoint != step:
                await asyncio.to_thread(self._folder.save, snapshot.folder, snapshot.state)
                self._history.checkpoint = step
            await asyncio.to_thread(self._folder.prune, snapshot.keep, self._protected())
            if snapshot.final:
                await asyncio.to_thread(self._folder.finish, snapshot.folder)
        except OSError as problem:
            if snapshot.final:
                raise
            message = f"step {step} was not saved: {problem}. Check the storage's space and health"
            self._notices.hold(Reason.CHECKPOINT_FAILED, message)
        else:
            self._notices.release(Reason.CHECKPOINT_FAILED)
        finally:
            await asyncio.to_thread(shutil.rmtree, snapshot.folder)
