"""The loop on a good day: batches, staleness, overlap, live settings and the records."""

import asyncio
import gc
import json
from collections import Counter

import numpy as np
import pytest

from rljob.coordinator.scheduler import OpenBatch
from tests.rig import lines, until


@pytest.mark.parametrize("bound", [0, 1, 3])
async def test_staleness_is_a_hard_bound_and_slow_prompts_are_not_starved(rig, bound):
    rig.set(sync={"maxStaleness": bound}, training={"steps": 12}, output={"saveRollouts": True})
    for _ in range(2):
        replica = await rig.replica()
        replica.engine.token_seconds = lambda prompt: 0.03 if prompt[0] % 7 == 0 else 0
    trainer = rig.trainer()
    await trainer.succeeds()

    rig.assert_whole_history()
    # The fake engine's tokens tell which adapter really sampled them.
    ages = [
        step - int(sample.tokens[-1]) // 1000
        for step, samples in enumerate(trainer.learner.samples)
        for sample in samples
    ]
    assert (min(ages), max(ages)) == (0, bound)
    assert max(line["maxStaleness"] for line in rig.metrics()) == bound
    assert sum(line["discardedGroups"] for line in rig.metrics()) == 0
    for row in lines(rig.output / "rollouts/step-000007.jsonl"):
        assert row["version"] == row["completion"][0] // 1000


async def test_a_finished_run_holds_its_results(rig):
    rig.set(checkpoint={"everySteps": 2, "keep": 2}, training={"steps": 7})
    await rig.replica()
    report = await rig.trainer().succeeds()

    assert (report.progress.progress, report.progress.checkpoint.step) == ("7/7", 7)
    assert report.progress.throughput.tokens_per_second > 0
    kept = sorted(path.name for path in (rig.output / "checkpoints").iterdir())
    assert kept == ["step-000006-attempt-1", "step-000007-attempt-1"]
    status = json.loads((rig.output / "status.json").read_text())
    assert (status["phase"], status["step"], status["attempt"]) == ("Succeeded", 7, 1)
    for line in rig.metrics():
        assert line["tokens"] == 4 * 2 * 4
        for name in ("reward", "tokensPerSecond", "stepSeconds", "syncSeconds", "staleness"):
            assert line[name] >= 0


async def test_engines_do_all_that_staleness_allows_while_rewards_are_slow(rig):
    rig.set(sync={"maxStaleness": 2})
    scoring = asyncio.Event()
    rig.task.before_scoring = lambda row: scoring.wait()
    engine = (await rig.replica()).engine
    trainer = rig.trainer()

    await until(lambda: len(engine.rollouts) == 3 * 4 and not engine.running)
    assert trainer.attempt._loop.ledger.state().drawn == 3 * 4  # so no more are on their way
    scoring.set()
    await trainer.succeeds()
    assert len(engine.rollouts) == 8 * 4


async def test_groups_are_spread_evenly_and_each_stays_on_one_replica(rig):
    rig.set(sync={"maxStaleness": 0}, rollout={"promptsPerStep": 6}, training={"steps": 3})
    engines = [(await rig.replica()).engine for _ in range(3)]
    for engine in engines:
        engine.token_seconds = lambda prompt: 0.25
    trainer = rig.trainer()
    await trainer.succeeds()

    assert [len(engine.rollouts) for engine in engines] == [6, 6, 6]
    assert {rollout["n"] for engine in engines for rollout in engine.rollouts} == {2}
    assert len({rollout["seed"] for engine in engines for rollout in engine.rollouts}) == 18


async def test_lowering_the_bound_discards_old_groups_and_samples_their_prompts_again(rig):
    rig.set(sync={"maxStaleness": 3})
    engine = (await rig.replica()).engine
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: len(engine.rollouts) == 4 * 4 and not engine.running)
    await rig.edit(sync={"maxStaleness": 0})
    trainer.child.awake.set()
    await trainer.succeeds()

    assert [line["discardedGroups"] for line in rig.metrics()] == [0, 4, 4, 4, 0, 0, 0, 0]
    assert {line["maxStaleness"] for line in rig.metrics()} == {0}
    rig.assert_whole_history()


async def test_live_settings_reach_the_learner_and_every_sidecar(rig):
    rig.set(training={"steps": 100_000}, sync={"verify": False})
    await rig.replica()
    trainer = rig.trainer()
    await trainer.reaches(2)
    assert not trainer.report.progress.inference.pods[0].verified

    await rig.edit(training={"learningRate": 0.5}, sync={"verify": True})
    await until(lambda: trainer.report.progress.inference.pods[0].verified)
    await until(lambda: trainer.report.applying is None and trainer.learner.rates[-1] == 0.5)
    await rig.edit(training={"steps": 1})
    await trainer.succeeds()


async def test_several_updates_share_one_batch_and_one_adapter(rig):
    rig.set(training={"steps": 3, "updatesPerStep": 2})
    await rig.replica()
    trainer = rig.trainer()
    report = await trainer.succeeds()

    assert [len(samples) for samples in trainer.learner.samples] == [4] * 6
    assert report.progress.policy.version == 3
    rig.assert_whole_history()


async def test_truncated_samples_can_be_left_out(rig):
    rig.set(training={"steps": 2, "maskTruncated": True})
    engine = (await rig.replica()).engine
    engine.spoil = lambda choice: choice.update(finish_reason="stop")  # the first of each group
    trainer = rig.trainer()
    await trainer.succeeds()

    assert [len(samples) for samples in trainer.learner.samples] == [4, 4]
    assert rig.metrics()[0]["truncated"] == 0.5


async def test_updates_that_stay_not_finite_end_the_job(rig):
    await rig.replica()
    trainer = rig.trainer()
    trainer.learner.finite = False
    assert "learningRate" in await trainer.fails("NotFinite")
    assert [line["droppedUpdates"] for line in rig.metrics()] == [1] * 5


@pytest.mark.parametrize(("mode", "versions"), [("Finish", 1), ("Resume", 2)])
async def test_a_long_rollout_finishes_or_resumes_at_a_swap(rig, mode, versions):
    rig.set(
        sync={"maxStaleness": 1, "inFlight": mode},
        rollout={"promptsPerStep": 1, "maxTokens": 50},
        training={"steps": 2},
    )
    engine = (await rig.replica()).engine
    slow = []

    def pace(prompt):
        slow.append(len(engine.rollouts) == 2)
        return 0.05 * slow[-1]

    engine.token_seconds = pace
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: len(engine.rollouts) == 2 and engine.rollout_tokens > 60)
    trainer.child.awake.set()
    await trainer.succeeds()

    for sample in trainer.learner.samples[1]:
        tokens = sample.tokens[sample.trained]
        assert len(tokens) == 50
        assert len(Counter(tokens // 1000)) == versions
        assert sample.logprobs[sample.trained] == pytest.approx(-(1 + tokens % 1000) / 1000)
    assert rig.metrics()[1]["staleness"] == 1


async def test_a_trained_batch_is_freed_without_the_cycle_collector(rig):
    rig.set(training={"steps": 100_000})
    await rig.replica()
    gc.collect()
    before = [one for one in gc.get_objects() if type(one) is OpenBatch]
    gc.disable()
    try:
        trainer = rig.trainer()
        await trainer.reaches(30)
        alive = sum(type(one) is OpenBatch for one in gc.get_objects()) - len(before)
    finally:
        gc.enable()
    assert 0 < alive < 15  # being sampled, trained on or written


async def test_advantages_scaled_by_the_batch_reach_the_learner_and_the_rollouts(rig):
    training = {"steps": 1, "advantage": {"scale": "Batch"}}
    rig.set(training=training, output={"saveRollouts": True})
    await rig.replica()
    trainer = rig.trainer()
    await trainer.succeeds()
    rollouts = lines(rig.output / "rollouts/step-000001.jsonl")
    rewards = np.array([line["reward"] for line in rollouts]).reshape(4, 2)
    expected = ((rewards - rewards.mean(1, keepdims=True)) / rewards.std(ddof=1)).flatten()
    assert [line["advantage"] for line in rollouts] == pytest.approx(expected)
    assert [datum.advantages[-1] for datum in trainer.learner.samples[0]] == pytest.approx(expected)


async def test_a_replica_that_does_not_give_its_candidates_fails_the_job(rig):
    rig.set(rollout={"topP": 0.8})
    (await rig.replica()).engine.spoil = lambda choice: choice.pop("sampling_mask")
    assert "rollout.topP and topK kept" in await rig.trainer().fails("GenerationFailed")
