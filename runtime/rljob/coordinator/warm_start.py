"""The warm start: supervised steps on demonstrations, which need no replica."""

import asyncio
import functools
import time
from dataclasses import dataclass
from typing import Any

from rljob.api.training import WarmStart
from rljob.coordinator.prompts.ledger import shuffled
from rljob.coordinator.settings import LiveSettings
from rljob.core.concurrency import Supervisor, together
from rljob.core.errors import JobError, Reason, SkipRow
from rljob.core.notices import Notices
from rljob.core.types import Datum
from rljob.learner.client import LearnerClient
from rljob.store.checkpoints import CheckpointState
from rljob.task.demonstrations import DemonstrationSet
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.health import Health
from rljob.telemetry.recorder import Recorder, SupervisedRecord

MOST_EMPTY_STEPS = 20
"""In a row. Demonstrations that are skipped so often are of no use."""


@dataclass
class WarmStartLoop:
    """A step's rows follow from its number and the seed, so a resume needs no ledger."""

    settings: LiveSettings
    warm_start: WarmStart
    notices: Notices
    supervisor: Supervisor
    demonstrations: DemonstrationSet
    learner: LearnerClient
    recorder: Recorder
    health: Health
    start: CheckpointState

    def __post_init__(self) -> None:
        self.step = self._saved = self.start.supervised
        """The last finished step."""
        self._ending: asyncio.Task[None] | None = None
        self._empty = 0
        rows, seed = self.demonstrations.rows, self.settings.spec.training.seed
        self._order = functools.lru_cache(maxsize=2)(functools.partial(shuffled, None, rows, seed))

    async def train(self) -> None:
        self.recorder.begin()
        self._clock = time.monotonic()
        coming = self.supervisor.spawn(self._batch(self.step + 1))
        while self.step < self.warm_start.steps:
            rows = await coming
            if self.step + 1 < self.warm_start.steps:
                coming = self.supervisor.spawn(self._batch(self.step + 2))
            await self.recorder.keep_up(Waits())
            await self.learner.accumulate(rows)
            # From the update until its record is made, a stop must wait.
            self._ending = self.supervisor.spawn(self._end_step(rows))
            await asyncio.shield(self._ending)
        self.recorder.end_warm_start()

    async def stop(self) -> None:
        """Save all whole steps, once `train` has been cancelled."""
        if self._ending:
            await asyncio.wait([self._ending])
        if self.step > self._saved or self.recorder.failed_to_save:
            await self._snapshot()
        self.recorder.hurry(0)
        await self.recorder.flush()

    async def _batch(self, step: int) -> list[list[Datum]]:
        """The data of each of a step's rows. One that is skipped has none."""
        size, count = self.warm_start.batch_size, self.demonstrations.rows
        places = (divmod(index, count) for index in range((step - 1) * size, step * size))
        return await together(self._data(self._order(epoch)[at]) for epoch, at in places)

    async def _data(self, row: int) -> list[Datum]:
        try:
            return await self.demonstrations.data(int(row))
        except SkipRow as skip:
            self._last_skip = skip.message
            message = f"a demonstration is skipped, like any more that fail: {skip.message}"
            self.notices.warn(Reason.DEMONSTRATION_SKIPPED, message)
            return []

    async def _end_step(self, rows: list[list[Datum]]) -> None:
        spec, step = self.settings.spec, self.step + 1
        own = {"learning_rate": self.warm_start.learning_rate, "steps": self.warm_start.steps}
        training = spec.training.model_copy(
            update=own | {"warmup_steps": 0, "schedule": "Constant"}
        )
        update = await self.learner.update(training, step, last=True)
        self.step, now = step, time.monotonic()
        seconds, self._clock = now - self._clock, now
        used = sum(map(bool, rows))
        line: dict[str, Any] = {
            "step": step,
            **{name: value for name, value in update.metrics.items() if used},
            "tokens": update.tokens,
            "rows": used,
            "skippedRows": len(rows) - used,
            "epoch": (step * len(rows) - 1) // self.demonstrations.rows,
            "stepSeconds": seconds,
            "tokensPerSecond": update.tokens / seconds,
            "time": round(time.time(), 3),
        }
        self.recorder.add(SupervisedRecord(line, spec))
        self.health.observe_learner(update.learner)
        self.health.observe_supervised(step, applied=update.applied)
        self._empty = 0 if used else self._empty + 1
        if self._empty == MOST_EMPTY_STEPS:
            message = f"nearly every row of warmStart.dataset is skipped: {self._last_skip}"
            raise JobError(Reason.INVALID_DATASET, message)
        if step % spec.checkpoint.every_steps == 0 or step == self.warm_start.steps:
            await self._snapshot()

    async def _snapshot(self) -> None:
        state = self.start.model_copy(update={"supervised": self.step})
        await self.recorder.checkpoint(self.learner.save, state, self.settings.spec.checkpoint.keep)
        self._saved = state.supervised
