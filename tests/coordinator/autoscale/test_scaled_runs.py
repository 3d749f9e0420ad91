"""Runs whose replicas follow the operator's policy, from a real coordinator's measurements."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from rljob.api.status import AutoscaleStatus
from rljob_operator.policies import autoscale
from tests.coordinator.test_bottleneck import one_at_a_time

RANGE = {"minReplicas": 1, "maxReplicas": 3}


def queued(engine):
    engine._decode = one_at_a_time(engine._decode, 0.5)


def late(engine):
    """As with long samples on an engine that has room: any number take as long as one."""
    decode = engine._decode
    engine._decode = lambda key, wanted, _, is_rollout: decode(key, wanted, 2, is_rollout)


class Scaler:
    """Does the operator's part: it asks the policy, and starts and drains replicas."""

    def __init__(self, rig, slow_down, **changes):
        self.rig, self.slow_down, self.replicas, self.history = rig, slow_down, [], [1]
        self.chosen = AutoscaleStatus(replicas=1, spec_replicas=1)
        rig.set(
            rollout={"promptsPerStep": 8},
            training={"steps": 10_000},
            sync={"maxStaleness": 1, "verify": False},
            inference={"autoscale": RANGE},
            checkpoint={"everySteps": 10_000},
        )
        rig.set(**changes)
        self.trainer = rig.trainer()

    async def until(self, condition):
        async with asyncio.timeout(1000):
            while not condition():
                await self._follow()
                await asyncio.sleep(2)

    async def _follow(self):
        report, attempt = self.trainer.report, self.trainer.attempt
        now = datetime.fromtimestamp(time.monotonic(), UTC)
        ready = len(attempt.pool.ready)
        seen = autoscale.Situation(now, report.progress.step, report.load, ready, 10)
        self.chosen = autoscale.choose(attempt.settings.spec, self.chosen, seen)
        if self.chosen.replicas != self.history[-1]:
            self.history.append(self.chosen.replicas)
        while len(self.replicas) < self.chosen.replicas:
            self.slow_down(engine := await self.rig.engine())
            self.replicas.append(await self.rig.replica(engine))
        while len(self.replicas) > self.chosen.replicas:
            self.replicas.pop().stop.set()


@pytest.mark.parametrize("weights", ["LoRA", pytest.param("Full", marks=pytest.mark.soak)])
async def test_a_run_grows_and_shrinks_with_one_outcome_for_each_prompt(rig, weights):
    scaler = Scaler(rig, queued, training={"weights": weights})
    await scaler.until(lambda: scaler.chosen.note == autoscale.AT_MOST)
    assert scaler.history == [1, 3]
    assert scaler.trainer.report.load.step_seconds < 2  # it was 4

    fast, rig.task.before_scoring = (
        rig.task.before_scoring,
        one_at_a_time(rig.task.before_scoring, 2.5),
    )
    await scaler.until(lambda: scaler.chosen.replicas == 1)
    assert scaler.history[1:] == sorted(scaler.history[1:], reverse=True)

    rig.task.before_scoring = fast
    await rig.edit(training={"steps": scaler.trainer.report.progress.step + 3})
    await scaler.trainer.succeeds()
    rig.assert_whole_history()


@pytest.mark.parametrize("weights", ["LoRA", "Full"])
async def test_a_learner_that_waits_for_long_samples_gets_no_more_replicas(rig, weights):
    def slow_to_swap(engine):
        late(engine)
        engine.load_seconds = 3

    scaler = Scaler(rig, slow_to_swap, training={"weights": weights})
    await scaler.until(lambda: scaler.chosen.note == autoscale.NO_USE or len(scaler.history) > 1)
    assert scaler.history == [1]
    assert scaler.trainer.report.progress.throughput.bottleneck == "Inference"


async def test_a_drained_replica_hands_its_samples_on(rig):
    scaler = Scaler(rig, late, inference={"replicas": 3})
    scaler.chosen = AutoscaleStatus(replicas=3, spec_replicas=3)
    await scaler.until(lambda: len(scaler.replicas) == 3)
    engines = [replica.engine for replica in scaler.replicas]
    await scaler.until(lambda: scaler.chosen.replicas == 1)
    await rig.edit(training={"steps": (steps := scaler.trainer.report.progress.step + 3)})
    await scaler.trainer.succeeds()
    rig.assert_whole_history()
    assert sum(len(engine.rollouts) for engine in engines) > 8 * steps, "none was interrupted"


async def test_a_job_that_has_shrunk_still_fails_if_its_only_replica_is_wrong(rig):
    rig.set(inference={"replicas": 3, "autoscale": RANGE})
    (engine := await rig.engine()).base = "wrong"
    await rig.replica(engine)
    await rig.trainer().fails("BaseWeightsDiffer")
