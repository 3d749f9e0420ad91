"""Writes each step's history and checkpoint, in order and off the learner's path."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.core.concurrency import race
from rljob.core.notices import Notices
from rljob.core.types import Batch
from rljob.store.checkpoints import CheckpointState
from rljob.store.folder import RunFolder
from rljob.store.layout import METRICS, WARM_START
from rljob.telemetry import highlights, records
from rljob.telemetry.background import BackgroundCheckpoints
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.checkpointer import Checkpointer, Snapshot
from rljob.telemetry.history import StepHistory
from rljob.telemetry.staging import Save, Staging, Written
from rljob.telemetry.trackers import tables

log = logging.getLogger(__name__)
BACKLOG = 4
PATIENCE_SECONDS = 12
RETRY_SECONDS = 5
SLOW = "waiting for the storage to take what was written"
CROWDED = "a checkpoint is due while the last is still being stored. Raise checkpoint.everySteps"


@dataclass(frozen=True)
class StepRecord:
    batch: Batch
    metrics: dict[str, Any]
    synced: asyncio.Future[None]
    """Adds `syncSeconds` to the metrics."""
    spec: Spec
    """The one that the step was made with."""


@dataclass(frozen=True)
class SupervisedRecord:
    line: dict[str, Any]
    spec: Spec


@dataclass(frozen=True)
class CatchUp:
    """Another try at the records that the storage lacks."""

    urgent: bool = False


Item = StepRecord | SupervisedRecord | Snapshot | CatchUp


class Recorder:
    """Queues what is to be written. A storage fault is shown, and does not stop training."""

    def __init__(
        self,
        folder: RunFolder,
        history: StepHistory,
        notices: Notices,
        protected: Callable[[], Collection[int]],
        written: Written,
    ) -> None:
        """`protected` gives the steps whose checkpoints must be kept, however old."""
        self._folder, self._history, self._notices = folder, history, notices
        self._staging = Staging(written)
        self._checkpointer = Checkpointer(folder, history, notices, protected, self._staging)
        self._queue: asyncio.Queue[Item] = asyncio.Queue()
        self._background = BackgroundCheckpoints(self._checkpointer, on_stored=self._catch_up)
        self._background_step = 0
        self._syncing: dict[int, asyncio.Future[None]] = {}
        """By step, what the queued records of full weights wait for."""
        self._finishing = False
        self._held_seconds = 0.0
        """How long checkpoints have waited for earlier ones since the last `keep_up`."""
        self._hurried_at = 0
        self._hurried: asyncio.Future[None] = asyncio.Future()
        self._writing, self._writing_seconds = False, 0.0
        self._behind = False
        """Whether the storage lacks some of the records."""

    async def resume(self, state: CheckpointState, *, own: bool) -> None:
        """Show the restored checkpoint's last step. `own` says that it is one of this run's."""
        history, restored = self._history, self._folder.restored
        history.lines += await asyncio.to_thread(_last_line, restored / METRICS)
        history.supervised += await asyncio.to_thread(_last_line, restored / WARM_START)
        if own:
            self._checkpointer.note_stored(state)

    def begin(self) -> None:
        """Note that training can go on from now."""
        self._history.has_begun, self._history.stepped_at = True, time.time()

    def end_warm_start(self) -> None:
        """Note that no step is due until the next `begin`."""
        self._history.stepped_at = None

    def add(self, item: StepRecord | SupervisedRecord) -> None:
        if isinstance(item, StepRecord):
            self._history.add(item.metrics)  # the status does not wait for storage
            if item.spec.training.full_weights:
                self._syncing[item.batch.step] = item.synced
        else:
            self._history.add_supervised(item.line)
        self._queue.put_nowait(item)

    async def checkpoint(
        self, save: Save, state: CheckpointState, keep: int, *, final: bool = False
    ) -> None:
        """Have the learner `save`, and queue a checkpoint of the steps so far.

        One of full weights first waits for the last, so the trainer's disk never holds two.
        """
        if not state.identity.full_weights:
            folder = await save()
        elif self._finishing:  # the final one has these steps, and is tried until a stop
            return
        else:
            since = time.monotonic()
            if self._background_step < state.step:
                self._give_up_syncs(self._background_step)
            self._background_step = state.step
            await self._wait(self._background.until_free, CROWDED)
            self._held_seconds += time.monotonic() - since
            stage = self._staging.complete if final else self._staging.begin
            folder = await stage(save, state)
            if not final:
                self._background.reserve()
        self._finishing = final
        self._queue.put_nowait(Snapshot(folder, state, keep, final))

    async def keep_up(self, waits: Waits) -> None:
        """Hold training back while storage is far behind with the steps' records."""
        if self._queue.qsize() > BACKLOG:
            since, before = time.monotonic(), self._writing_seconds
            self._give_up_syncs()
            await self._wait(self._queue.join, SLOW)
            seconds = time.monotonic() - since
            waits.storage = min(seconds, self._writing_seconds - before)
            waits.inference += seconds - waits.storage  # records wait for `synced` too
        waits.storage, self._held_seconds = waits.storage + self._held_seconds, 0.0

    @property
    def failed_to_save(self) -> bool:
        return Reason.CHECKPOINT_FAILED in self._notices.holdups

    def stop_waiting(self) -> None:
        """From now on no record waits for `synced`, and no checkpoint is tried again."""
        self._hurried.cancel()

    def hurry(self, step: int) -> None:
        """Leave out the waiting checkpoints that the one of `step` makes needless."""
        self._hurried_at = step
        self.stop_waiting()
        self._catch_up()

    async def flush(self) -> None:
        await self._wait(self._background.until_free, SLOW)
        await self._wait(self._queue.join, SLOW)

    async def run(self) -> None:
        await race(self._write_in_order(), self._background.run())

    def _give_up_syncs(self, last_step: float = math.inf) -> None:
        """Let these records go without `syncSeconds`, so that no slow replica holds training up."""
        for step, synced in self._syncing.items():
            if step <= last_step:
                synced.cancel()

    async def _wait(self, done: Callable[[], Awaitable[object]], message: str) -> None:
        while True:
            try:
                await asyncio.wait_for(done(), PATIENCE_SECONDS)
                return self._notices.release(Reason.STORAGE_SLOW)
            except TimeoutError:
                if self._writing or self._background.storing:
                    self._notices.hold(Reason.STORAGE_SLOW, message)

    async def _write_in_order(self) -> NoReturn:
        while True:
            item = await self._next()
            if isinstance(item, StepRecord):
                await asyncio.wait([item.synced, self._hurried], return_when="FIRST_COMPLETED")
                self._syncing.pop(item.batch.step, None)
                item.metrics.setdefault("syncSeconds", None)
            self._writing, since = True, time.monotonic()
            match item:
                case StepRecord():
                    await self._step(item)
                case SupervisedRecord():
                    await self._supervised_step(item)
                case Snapshot(full_weights=True, final=False):
                    await self._background.put(item)
                case Snapshot():
                    await self._checkpoint(item)
                case CatchUp() if self._behind:
                    await self._send(urgent=item.urgent)
            self._writing = False
            self._writing_seconds += time.monotonic() - since
            self._queue.task_done()

    def _catch_up(self) -> None:
        self._queue.put_nowait(CatchUp(urgent=True))

    async def _next(self) -> Item:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if self._behind else None):
                    return await self._queue.get()
            self._queue.put_nowait(CatchUp())

    async def _step(self, record: StepRecord) -> None:
        batch, line, folder, spec = record.batch, record.metrics, self._folder, record.spec

        def keep() -> bool:
            groups = records.samples(batch)
            outcomes, samples = records.outcomes(batch), highlights.extremes(groups)
            folder.add_step(batch.step, spec, records.encode(line), outcomes, samples)
            if spec.output.trackers.want_tables and tables.is_due(batch.step, spec.training.steps):
                folder.add_table(tables.table_line(groups, line["time"]))
            if spec.output.save_rollouts:
                return folder.add_rollouts(batch.step, records.rollouts(groups))
            folder.add_groups(batch.step, highlights.whole_groups(groups))
            return True

        if not await asyncio.to_thread(keep):
            self._notices.warn(
                Reason.ROLLOUTS_LOST,
                f"rollouts from step {batch.step} on are lost until the storage works again, "
                "as the trainer has no room to keep more",
            )
        log.info("step %d: %s", batch.step, _summary(line, "reward", "teacherKL"))
        await self._send()

    async def _supervised_step(self, record: SupervisedRecord) -> None:
        line = record.line
        await asyncio.to_thread(self._folder.add_supervised_step, record.spec, records.encode(line))
        log.info("supervised step %d: %s", line["step"], _summary(line, "loss"))
        await self._send()

    async def _send(self, *, urgent: bool = False) -> None:
        try:
            self._behind = not await asyncio.to_thread(self._folder.flush, urgent)
        except OSError as problem:
            self._behind = True
            unsent = "the history" + (" and any rollouts" if self._folder.unsent_rollouts else "")
            self._notices.hold(Reason.STORAGE_FAILING, f"cannot write {unsent}: {problem}")
        else:
            self._notices.release(Reason.STORAGE_FAILING)

    async def _checkpoint(self, snapshot: Snapshot) -> None:
        """Store a checkpoint. The last one has no successor, so it is tried until it is stored."""
        step, checkpointer = snapshot.state.step, self._checkpointer
        try:
            if step < self._hurried_at and step not in checkpointer.protected():
                return
            while not await self._saved(snapshot) and snapshot.final and not self._hurried.done():
                self._writing = False
                await asyncio.wait([self._hurried], timeout=RETRY_SECONDS)
        finally:
            await checkpointer.release(snapshot)

    async def _saved(self, snapshot: Snapshot) -> bool:
        checkpointer = self._checkpointer
        if not (await checkpointer.add_history(snapshot) and await checkpointer.store(snapshot)):
            return False
        if self._behind:
            await self._send(urgent=True)
        if snapshot.final and (lost := self._folder.unsent_rollouts):
            message = f"the storage did not take the rollouts of {lost} steps"
            self._notices.warn(Reason.ROLLOUTS_LOST, message)
        return True


def _last_line(file: Path) -> list[dict[str, Any]]:
    lines = file.read_bytes().splitlines() if file.exists() else []
    return [json.loads(line) for line in lines[-1:]]


def _summary(line: dict[str, Any], *columns: str) -> str:
    figures = [f"{name} {line[name]:.3f}" for name in columns if line.get(name) is not None]
    return f"{', '.join(figures) or 'done'} in {line['stepSeconds']:.1f} s"
