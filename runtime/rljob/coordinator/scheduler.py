"""Keeps as many batches generating as the staleness bound allows.

A prompt belongs to a step from the moment it is drawn, and starts under an adapter that is
young enough for that step. So a slow group is waited for, not overtaken and thrown away:
long completions are trained on as often as short ones, and no generated token is wasted.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from rljob.algorithms.policy_gradient import advantages
from rljob.api.errors import JobError
from rljob.api.wire import Adapter
from rljob.coordinator.context import Context
from rljob.coordinator.grading import Grading
from rljob.coordinator.ledger import Draw, Ledger
from rljob.core.types import Group, SkipRow
from rljob.replicas.pool import Choose, Replica, ReplicaPool
from rljob.replicas.sampler import GroupSampler
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.timing import GroupTimer, Spent, WaitSplitter

REFILLS_PER_PROMPT = 4
SKIPS_PER_PROMPT = 50
"""Over a batch. A dataset that needs more to fill one is of no use."""

NewSampler = Callable[[tuple[object, ...], Choose], GroupSampler]


@dataclass(frozen=True)
class ScoredGroup:
    draw: Draw
    group: Group
    advantages: list[float | None]
    sampler: GroupSampler
    spent: Spent

    @property
    def version(self) -> int:
        return min(episode.version for episode in self.group.episodes)


@dataclass
class Batch:
    step: int
    groups: list[ScoredGroup] = field(default_factory=list)
    skipped: list[tuple[Draw, str]] = field(default_factory=list)
    skips: Counter[str] = field(default_factory=Counter)
    discarded: int = 0
    """Groups that were sampled again: too old, or from a replica that proved wrong."""
    waits: Waits = field(default_factory=Waits)
    arrived: asyncio.Queue[ScoredGroup] = field(default_factory=asyncio.Queue)


class Scheduler:
    def __init__(
        self,
        context: Context,
        pool: ReplicaPool,
        ledger: Ledger,
        grading: Grading,
        new_sampler: NewSampler,
        step: int,
    ) -> None:
        """`step` is the last one done."""
        self._context, self._pool, self._ledger = context, pool, ledger
        self._grading, self._new_sampler = grading, new_sampler
        self._done = self._opened = step
        self._batches: dict[int, Batch] = {}
        self._filling = 0
        self._splitter = WaitSplitter()
        self._quiet_since = 0.0
        """When a group was last delivered, or the learner last took up a batch."""

    async def run(self) -> NoReturn:
        while True:
            await self._context.changes.until(lambda: self._opened < self._horizon())
            self._open()

    def batch(self, step: int) -> Batch:
        if step > self._opened:
            self._open()
        return self._batches[step]

    async def arrivals(self, batch: Batch) -> AsyncIterator[list[ScoredGroup]]:
        """The batch's groups, as soon as they are scored."""
        self._quiet_since, waited = time.monotonic(), 0.0
        while len(batch.groups) < self._context.spec.rollout.prompts_per_step:
            since = time.monotonic()
            waiting = [await batch.arrived.get()]
            waited += max(0, self._quiet_since - since)
            waiting += [batch.arrived.get_nowait() for _ in range(batch.arrived.qsize())]
            accepted = []
            for scored in waiting:
                self._splitter.see(scored.spent)
                if scored.version >= self._oldest(batch.step) and not scored.sampler.tainted:
                    accepted.append(scored)
                else:
                    batch.discarded += 1
                    self._start(batch, scored.draw)
            batch.groups += accepted
            yield accepted
        # The last group set the length of the wait, and all of its time counts: not just its end,
        # which is always with the rewards.
        batches = self._context.spec.sync.max_staleness + 1
        share = self._splitter.of_inference(batch.groups[-1].spent, batches)
        batch.waits.inference += waited * share
        batch.waits.rewards += waited * (1 - share)

    def settle(self, batch: Batch, updated: float) -> None:
        """The batch has been trained on, with its last update ending at that time."""
        spec = self._context.spec
        # Near the end, sampling stands still for lack of steps, however fast the learner is.
        if not self._filling and batch.step + spec.sync.max_staleness <= spec.training.steps:
            batch.waits.trainer = max(0, updated - self._quiet_since)
        for draw in (*(one.draw for one in batch.groups), *(draw for draw, _ in batch.skipped)):
            self._ledger.settle(draw)
        del self._batches[batch.step]
        self._done = batch.step
        self._context.changes.notify()

    def _horizon(self) -> int:
        spec = self._context.spec
        return min(spec.training.steps, self._done + 1 + spec.sync.max_staleness)

    def _oldest(self, step: int) -> int:
        """Step n trains version n - 1."""
        return step - 1 - self._context.spec.sync.max_staleness

    def _open(self) -> None:
        self._opened += 1
        batch = self._batches[self._opened] = Batch(self._opened)
        for _ in range(self._context.spec.rollout.prompts_per_step):
            self._start(batch, self._ledger.draw())

    def _start(self, batch: Batch, draw: Draw) -> None:
        self._filling += 1
        self._context.spawn(self._fill(batch, draw))

    async def _fill(self, batch: Batch, draw: Draw) -> None:
        """Deliver one group to `batch`, drawing further prompts in place of those skipped."""
        timer = GroupTimer()
        while True:
            try:
                batch.arrived.put_nowait(await self._score(batch, draw, timer))
                break
            except SkipRow as skip:
                self._skip(batch, draw, skip)
                draw = self._ledger.draw()
        self._filling -= 1
        self._quiet_since = time.monotonic()

    async def _score(self, batch: Batch, draw: Draw, timer: GroupTimer) -> ScoredGroup:
        step = batch.step  # the batch will hold the policy, which must not hold the batch

        def young_enough(replica: Replica) -> Adapter | None:
            newest = self._pool.newest(replica)
            return newest if newest and newest.version >= self._oldest(step) else None

        sampler = self._new_sampler((draw.epoch, draw.row), young_enough)
        group = await self._grading.rollout(draw.row, timer.timed(sampler))
        spec = self._context.spec
        values = advantages([episode.reward for episode in group.episodes], spec.training.loss.name)
        refills = REFILLS_PER_PROMPT * spec.rollout.prompts_per_step if spec.rollout.refill else 0
        if not any(values) and batch.skips["NoSignal"] < refills:
            raise SkipRow("NoSignal", "all its rewards are equal")
        return ScoredGroup(draw, group, values, sampler, timer.spent())

    def _skip(self, batch: Batch, draw: Draw, skip: SkipRow) -> None:
        batch.skipped.append((draw, skip.reason))
        batch.skips[skip.reason] += 1
        if skip.reason != "NoSignal":
            message = f"row {draw.row} is skipped, like any more of its kind: {skip.message}"
            self._context.warn(skip.reason, message)
        if len(batch.skipped) > SKIPS_PER_PROMPT * self._context.spec.rollout.prompts_per_step:
            raise JobError(
                "InvalidPrompts",
                f"nearly every prompt is skipped ({dict(batch.skips)}). "
                f"Row {draw.row}: {skip.message}",
            )
