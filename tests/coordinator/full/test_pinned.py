"""Evaluations with full weights, which keep some replicas on their version."""

import asyncio
import json

import pytest

from rljob.replicas import swaps
from rljob.store.folder import RunFolder
from rljob.store.room import Room
from tests.coordinator.full.helpers import advance, assert_no_stray_token, finish, stepped, versions
from tests.rig import lines, until

HELD_OUT = 500


@pytest.fixture(autouse=True)
def gate(rig):
    """Evaluations sample only while it is set."""
    sets = [{"name": "test", "samplesPerPrompt": 4, "temperature": 1}]
    rig.set(evaluation={"everySteps": 3, "datasets": sets})
    gate, evaluate = asyncio.Event(), rig.task.evaluate

    async def gated(*args):
        await gate.wait()
        return await evaluate(*args)

    rig.task.evaluate = gated
    gate.set()
    return gate


def assert_one_version_each(rig, steps):
    for step in steps:
        samples = lines(rig.output / f"evaluation/step-{step:06}-test.jsonl")
        tokens = [token for one in samples for token in one["completion"]]
        assert len(tokens) == 5 * 4 * 4 and {token // 1000 for token in tokens} == {step}
    results = sorted(rig.output.glob("evaluation/*.json"))
    assert [json.loads(path.read_text())[0]["step"] for path in results] == steps


@pytest.mark.parametrize("replicas", [1, 3])
async def test_each_evaluation_sees_one_version(rig, replicas):
    for _ in range(replicas):
        engine = (await rig.replica()).engine
        engine.token_seconds = lambda prompt: 0.5 if prompt[0] >= HELD_OUT else 0.01
    trainer = rig.trainer()
    assert not (await trainer.succeeds()).warnings
    assert_one_version_each(rig, [0, 3, 6, 8])
    assert_no_stray_token(trainer.learner, 2)


async def test_half_stay_behind_through_several_pins_while_the_others_train(rig, gate):
    gate.clear()
    engines, trainer = [(await rig.replica()).engine for _ in range(4)], stepped(rig)
    for step in range(8):
        await advance(trainer, step, [0, 0, step, step])
    assert sorted(len(engine.loads) for engine in engines) == [2, 2, 9, 9]
    await until(lambda: len(rig.metrics()) == 7)
    assert all(line["syncSeconds"] is not None for line in rig.metrics())
    gate.set()
    await finish(trainer)
    assert_one_version_each(rig, [0, 3, 6, 8])


async def test_when_the_holder_dies_another_goes_back(rig, gate):
    gate.clear()
    replicas, trainer = [await rig.replica() for _ in range(3)], stepped(rig)
    await advance(trainer, 0, [0, 0, 0])
    await advance(trainer, 2, [0, 2, 2])
    (holder,) = [one for one in replicas if one.engine.label.startswith("v0-")]
    await holder.kill()
    gate.set()
    await finish(trainer)
    assert_one_version_each(rig, [0, 3, 6, 8])


async def test_an_answer_that_another_version_had_a_part_in_is_not_evaluated(rig, gate):
    engine, trainer = (await rig.replica()).engine, stepped(rig)
    await advance(trainer, 2, [2])
    earlier, spoilt = engine.label, []

    def spoil(choice):
        if not spoilt and engine.label.startswith("v3-"):
            choice["weight_versions"].insert(0, {"version": earlier, "start": 0, "end": 1})
            spoilt.append(choice.update(token_ids=[2000] * 4))

    rollout = rig.task.rollout
    rig.task.rollout = lambda *args: after(lambda: spoilt, rollout, *args)
    engine.spoil = spoil
    await finish(trainer)
    assert_one_version_each(rig, [0, 3, 6, 8])


async def after(condition, call, *args):
    await until(condition)
    return await call(*args)


async def test_training_waits_for_the_only_replica_and_the_status_says_why(rig):
    engine, trainer = (await rig.replica()).engine, stepped(rig)
    engine.token_seconds = lambda prompt: 50 * (prompt[0] >= HELD_OUT)
    await advance(trainer, 3, [0])
    await until(lambda: len(rig.metrics()) == 3, seconds=5)
    assert {(line["syncSeconds"], line["pauseSeconds"]) for line in rig.metrics()} == {(None, None)}
    await asyncio.sleep(2 * swaps.IDLE_SECONDS)
    assert versions(trainer) == [0]
    assert "step 0" in await trainer.says("Evaluating")
    assert trainer.attempt.metrics.get_sample_value("rljob_evaluation_hold") == 1
    engine.token_seconds = lambda prompt: 0
    assert not (await finish(trainer)).warnings


async def test_an_evaluation_that_waits_for_trainings_place_is_no_deadlock(rig, gate):
    """Training may hold the place of an agent that the evaluation needs, until it has sampled."""
    gate.clear()
    rig.set(sync={"maxStaleness": 0})
    replicas, trainer = [await rig.replica() for _ in range(2)], stepped(rig)
    await advance(trainer, 0, [0, 0])
    await advance(trainer, 1, [0, 1])
    await next(one for one in replicas if one.engine.label.startswith("v1-")).kill()
    trainer.limit = 3
    await until(lambda: trainer.report.progress.step == 3, seconds=300)
    gate.set()
    await finish(trainer)
    assert_one_version_each(rig, [0, 3, 6, 8])


@pytest.mark.parametrize("others", [1, 2])
async def test_when_the_holder_fails_every_request_another_goes_back(rig, gate, others):
    gate.clear()
    replicas, trainer = [await rig.replica() for _ in range(1 + others)], stepped(rig)
    await advance(trainer, 0, [0] + [0] * others)
    await advance(trainer, 2, [0] + [2] * others)
    (holder,) = [one for one in replicas if one.engine.label.startswith("v0-")]
    holder.engine.errors = [(503, "busy")] * 100_000
    gate.set()
    await finish(trainer)
    assert_one_version_each(rig, [0, 3, 6, 8])


async def test_the_documented_storage_is_enough_and_is_pruned_before_a_save(rig, gate, monkeypatch):
    spec = rig.set(training={"steps": 15}, checkpoint={"everySteps": 1, "keep": 1}).spec
    found, save = {}, RunFolder.save

    def counted(self, folder, state):
        found[state.step] = {int(path.name[5:11]) for path in rig.output.glob("checkpoints/*")}
        return save(self, folder, state)

    async def evaluated(count):
        await until(lambda: len(list(rig.output.glob("evaluation/*.json"))) == count)

    monkeypatch.setattr(RunFolder, "save", counted)
    for _ in range(2):
        await rig.replica()
    trainer = stepped(rig)
    await evaluated(1)
    gate.clear()
    trainer.limit = 11
    await until(lambda: trainer.attempt.history.checkpoint == 11)
    await until(lambda: not list(rig.output.glob("checkpoints/step-000010-*")))
    assert found[11] == {3, 6, 9, 10} and len(found[11]) < Room(spec, 1).checkpoints
    gate.set()
    await evaluated(4)
    best = trainer.report.progress.checkpoint.best_step
    await finish(trainer)
    assert found[12] == {11, best} - {0}
