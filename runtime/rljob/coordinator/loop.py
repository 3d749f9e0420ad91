"""The training loop: a batch to the learner, an adapter to the replicas, again."""

import asyncio
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rljob.algorithms.policy_gradient import trainable
from rljob.api.wire import Adapter
from rljob.coordinator.context import Context
from rljob.coordinator.evaluation import Evaluator
from rljob.coordinator.ledger import Ledger
from rljob.coordinator.scheduler import Batch, Scheduler, ScoredGroup
from rljob.learner.client import LearnerClient
from rljob.learner.results import Update
from rljob.replicas.pool import ReplicaPool
from rljob.replicas.publisher import Publisher
from rljob.store.checkpoints import CheckpointState
from rljob.store.identity import RunIdentity
from rljob.telemetry import records
from rljob.telemetry.bottleneck import BottleneckDetector
from rljob.telemetry.health import Health
from rljob.telemetry.recorder import CHECKPOINT_FAILED, Recorder, Snapshot, StepRecord

CHECK_EVERY_STEPS = 10
CHECK_TOKENS = 256
SYNC_PATIENCE = 10
"""Seconds that a step's record waits to learn how long its adapter took to be served."""
SLOW_LINK = 50e6
"""Bytes a second. The time that the adapter takes over such a link is added."""


@dataclass
class TrainingLoop:
    context: Context
    pool: ReplicaPool
    publisher: Publisher
    learner: LearnerClient
    ledger: Ledger
    scheduler: Scheduler
    recorder: Recorder
    evaluator: Evaluator
    identity: RunIdentity
    scratch: Path
    step: int
    """The last one done."""
    adapter: Adapter
    """Its adapter."""
    _ending: asyncio.Task[None] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._health = Health(self.context)
        self._saved = self.step
        self._clock = time.monotonic()
        self._detector = BottleneckDetector()

    async def train(self) -> None:
        self.evaluator.consider(self.adapter)
        if self.step < self.context.spec.training.steps:
            await self.context.changes.until(lambda: self.pool.ready)
        self._clock = time.monotonic()
        while self.step < self.context.spec.training.steps:
            await offer_probes(self.context, self.publisher, self.learner)
            batch = self.scheduler.batch(self.step + 1)
            await self.recorder.keep_up(batch.waits)
            updates = await self._feed(batch)
            # From the last update until the ledger has it, a stop must wait: see `stop`.
            self._ending = self.context.spawn(self._end_step(batch, updates))
            await asyncio.shield(self._ending)
        if self.evaluator.consider(self.adapter, last=True):
            await self._snapshot()
        await self.evaluator.finish()
        await self._snapshot(final=True)
        await self.recorder.flush()

    async def stop(self) -> None:
        """After `train` was cancelled: save all whole steps."""
        if self._ending:
            await asyncio.wait([self._ending])
        if self.step > self._saved or CHECKPOINT_FAILED in self.context.holdups:
            await self._snapshot()
        self.recorder.hurry(self.step)
        await self.recorder.flush()

    async def _feed(self, batch: Batch) -> list[Update]:
        """Give the learner the batch, and make all its updates but the last."""
        shares = self.context.spec.training.updates_per_step
        async for arrived in self.scheduler.arrivals(batch):
            if shares == 1:
                await self._accumulate(arrived)
        updates = []
        if shares > 1:
            ordered = sorted(batch.groups, key=lambda scored: scored.draw)
            for share in range(shares):
                if share:
                    training = self.context.spec.training
                    updates.append(await self.learner.update(training, batch.step, last=False))
                await self._accumulate(ordered[share::shares])
        return updates

    async def _accumulate(self, groups: list[ScoredGroup]) -> None:
        training = self.context.spec.training
        await self.learner.accumulate([trainable(g.group, g.advantages, training) for g in groups])

    async def _end_step(self, batch: Batch, updates: list[Update]) -> None:
        spec = self.context.spec
        updates.append(await self.learner.update(spec.training, batch.step, last=True))
        updated = time.monotonic()
        self.scheduler.settle(batch, updated)
        self.step = batch.step
        check = spec.sync.verify and self.step % CHECK_EVERY_STEPS == 0
        export = await self.learner.export(_check_tokens(batch) if check else None)
        self.adapter = await self.publisher.publish(self.step, export)
        line: dict[str, Any] = {}
        synced = self.context.spawn(self._time_sync(self.adapter, updated, line))
        evaluated = self.evaluator.consider(self.adapter)

        line |= records.metrics(batch, updates)
        seconds, self._clock = updated - self._clock, updated
        line |= {
            "stepSeconds": seconds,
            **batch.waits.columns(),
            "bottleneck": self._detector.after(batch.waits, seconds, spec.sync.max_staleness),
            "tokensPerSecond": line["tokens"] / seconds,
            "adapter": self.adapter.name,
            "time": round(time.time(), 3),
        }
        self.recorder.add(StepRecord(batch, line, synced))
        self._health.observe(batch, line)
        if evaluated or self.step % spec.checkpoint.every_steps == 0:
            await self._snapshot()

    async def _time_sync(self, adapter: Adapter, since: float, line: dict[str, Any]) -> None:
        served = await self.pool.served(adapter, SYNC_PATIENCE + adapter.size / SLOW_LINK)
        line["syncSeconds"] = time.monotonic() - since if served else None

    async def _snapshot(self, *, final: bool = False) -> None:
        folder = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=self.scratch))
        state = CheckpointState(step=self.step, ledger=self.ledger.state(), identity=self.identity)
        await self.learner.save(folder)
        self.recorder.add(Snapshot(folder, state, final))
        self._saved = state.step


async def offer_probes(context: Context, publisher: Publisher, learner: LearnerClient) -> None:
    if context.spec.sync.verify and not publisher.verification:
        await publisher.publish_probes(*await learner.verification())


def _check_tokens(batch: Batch) -> list[int] | None:
    """The end of a real sample, which is where the adapter matters."""
    episodes = (episode for scored in batch.groups for episode in scored.group.episodes)
    samples = [sample.tokens for episode in episodes for sample in episode.samples]
    if not samples:
        return None
    longest = max(samples, key=len)  # less one token: vLLM needs room to generate
    return [int(token) for token in longest[1:][-CHECK_TOKENS:]] if len(longest) > 2 else None
