"""Routing on its way from the engines to the learner."""

import numpy as np
import pytest

from tests.fakes import model
from tests.rig import until


def assert_routed(samples):
    assert samples
    for sample in samples:
        rows = [model.routing(position) for position in range(len(sample.tokens) - 1)]
        np.testing.assert_array_equal(sample.routing, rows)


@pytest.fixture(autouse=True)
def moe(rig):
    rig.make_moe()
    rig.set(routerReplay={"enabled": True}, rollout={"samplesPerPrompt": 4})


@pytest.mark.parametrize("tokens", [1, 4])
async def test_every_token_gets_its_row_and_the_prompts_rows_travel_once(rig, tokens):
    rig.set(training={"steps": 2}, rollout={"maxTokens": tokens})
    engine = (await rig.replica(routing=True)).engine
    trainer = rig.trainer()
    report = await trainer.succeeds()

    assert_routed(trainer.learner.samples[0])
    asked = [(rollout["n"], rollout["routed_experts_prompt_start"]) for rollout in engine.rollouts]
    assert sorted(asked) == [(1, 0)] * 8 + [(3, 3)] * 8
    assert report.progress.router_replay.active
    assert not report.warnings


async def test_routing_survives_a_move_to_another_replica(rig):
    rig.set(training={"steps": 1}, rollout={"maxTokens": 60})
    leaving = await rig.replica(routing=True)
    leaving.engine.token_seconds = lambda prompt: 0.2
    trainer = rig.trainer()
    await until(lambda: leaving.engine.rollout_tokens > 50)
    staying = await rig.replica(routing=True)
    leaving.stop.set()
    await trainer.succeeds()

    assert_routed(trainer.learner.samples[0])
    for rollout in staying.engine.rollouts:
        assert rollout["routed_experts_prompt_start"] == len(rollout["prompt"]) - 1


async def test_replay_starts_once_all_replicas_have_rolled_and_ends_when_turned_off(rig):
    rig.set(routerReplay={"enabled": False}, training={"steps": 100_000})
    old = [await rig.replica(), await rig.replica()]
    trainer = rig.trainer()
    await trainer.reaches(2)
    assert [warning.reason for warning in trainer.report.warnings] == ["RouterReplayOff"]

    await rig.edit(routerReplay={"enabled": True})
    old[0].stop.set()
    rolled = await rig.replica(routing=True)
    await until(lambda: rolled.engine.rollouts)
    await trainer.reaches(len(trainer.learner.steps) + 5)
    assert trainer.report.applying.reason == "RollingReplicas"
    assert not trainer.report.progress.router_replay.active

    old[1].stop.set()
    await until(lambda: trainer.report.applying is None)
    await trainer.reaches(len(trainer.learner.steps) + 5)
    assert trainer.report.progress.router_replay.active
    assert_routed(trainer.learner.samples[-1])

    await rig.edit(routerReplay={"enabled": False})
    await until(lambda: not trainer.report.progress.router_replay.active)


@pytest.mark.parametrize("returns", ["nothing", "zeros"])
async def test_an_engine_with_no_real_routing_fails_the_job(rig, returns):
    engine = await rig.engine(routing=returns == "zeros")
    engine.zero_routing = True
    await rig.replica(engine, routing=True)
    await rig.trainer().fails("RoutingMissing")
    assert not engine.rollouts


async def test_a_dense_model_is_refused_before_any_engine_starts(rig):
    (rig.model / "config.json").write_text('{"model_type": "qwen3"}')
    replica = await rig.replica(routing=True)
    assert "dense" in await rig.trainer().fails("InvalidModel")
    assert not (replica.folder / "engine.yaml").exists()


async def test_turning_replay_on_for_a_dense_model_is_refused_and_training_goes_on(rig):
    (rig.model / "config.json").write_text('{"model_type": "qwen3"}')
    rig.set(routerReplay={"enabled": False}, training={"steps": 100_000})
    await rig.replica()
    trainer = rig.trainer()
    await trainer.reaches(1)
    await rig.edit(routerReplay={"enabled": True})
    await trainer.reaches(len(trainer.learner.steps) + 3)
    assert "dense" in trainer.report.applying.message
