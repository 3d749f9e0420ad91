"""Whole runs with an adaptive curriculum, in which only the odd rows give a signal."""

import itertools
from collections import Counter

import pytest

from tests.coordinator.test_resume import kill_at, run_to
from tests.coordinator.test_rewards import broken
from tests.rig import lines

STEPS = 40


def mixed(tokens):
    return int(tokens[0]) % 1000 / 1000


def reward(row, tokens):
    """Rows 0, 4, 8 and so on are solved, and rows 2, 6, 10 and so on are hopeless."""
    return mixed(tokens) if row % 2 else float(row % 4 == 0)


@pytest.fixture(autouse=True)
async def engine(rig):
    rig.set(dataset={"curriculum": "Adaptive"}, checkpoint={"everySteps": 5})
    rig.set(training={"steps": STEPS}, rollout={"samplesPerPrompt": 4})
    rig.task.rows, rig.task.reward = 12, reward
    engine = (await rig.replica()).engine
    engine.token_seconds = lambda prompt: 0.001 * (prompt[0] % 5) ** 2
    return engine


def outcomes(rig):
    return lines(rig.output / "outcomes.jsonl")


def trained(history):
    return [row for line in history for _, row in line["trained"]]


def skipped(history, why):
    return [row for line in history for _, row, reason in line["skipped"] if reason == why]


async def test_rows_without_signal_rest_at_no_cost_and_are_accounted_for(rig, engine):
    rig.set(training={"steps": 64})  # over 16 epochs after the first ten steps
    report = await rig.trainer().succeeds()

    rig.assert_whole_history()
    assert not report.warnings and not report.notice
    history = outcomes(rig)
    assert set(resting := skipped(history, "Resting")) == set(range(0, 12, 2))
    assert sum(line["skippedPrompts"].get("Resting", 0) for line in rig.metrics()) == len(resting)
    assert len(engine.rollouts) == len(trained(history)) < 0.65 * 4 * 64
    late = trained(history[10:])
    assert set(late) == set(range(12))
    assert sum(row % 2 for row in late) > 0.85 * len(late)


@pytest.mark.parametrize(
    ("refill", "updates", "least"), [(False, 1, 4), (False, 5, 5), (True, 1, 7)]
)
async def test_a_batch_shrinks_no_further_than_its_settings_allow(rig, refill, updates, least):
    rig.set(rollout={"promptsPerStep": 7, "refill": refill})
    rig.set(training={"steps": 15, "updatesPerStep": updates})
    rig.task.reward = lambda row, tokens: mixed(tokens) if row == 1 else 0.0
    trainer = rig.trainer()
    await trainer.succeeds()

    sizes = [len(line["trained"]) for line in outcomes(rig)]
    assert (sizes[0], max(sizes), min(sizes)) == (7, 7, least)
    assert all(trainer.learner.samples)
    rig.assert_whole_history()


async def test_rows_return_once_they_give_a_signal_again(rig):
    rig.set(training={"steps": 70})
    trainer = await run_to(rig, 15)
    rig.task.reward = lambda row, tokens: 1.0 if row % 2 else mixed(tokens)
    trainer.child.awake.set()
    await trainer.succeeds()

    history = outcomes(rig)
    assert set(skipped(history[:15], "Resting")) == set(range(0, 12, 2))
    assert set(skipped(history[50:], "Resting")) == set(range(1, 12, 2))


@pytest.mark.parametrize("refill", [False, True])
async def test_a_killed_and_stopped_run_draws_what_a_calm_one_does(rig, refill):
    rig.set(sync={"maxStaleness": 0}, rollout={"refill": refill})
    for step in (3, 12):
        await kill_at(rig, step)
    trainer = rig.trainer()
    await trainer.reaches(21)
    trainer.stop.set()
    assert (await trainer.ends())[1].state == "Stopped"
    await rig.trainer().succeeds()
    rig.assert_whole_history()

    rough, rig.output = outcomes(rig), rig.folder / "calm"
    await rig.trainer().succeeds()
    assert skipped(rough, "Resting") and rough == outcomes(rig)


async def test_kills_with_several_batches_in_flight_lose_no_row_and_repeat_none(rig):
    rig.set(rollout={"refill": True})
    rig.task.prompt = lambda row: [row] * (64 if row == 5 else 3)
    for step in (3, 7, 12, 26):
        await kill_at(rig, step)
    await rig.trainer().succeeds()
    rig.assert_whole_history()


async def test_refill_pays_for_few_of_the_rows_that_it_would_replace(rig):
    rig.set(rollout={"refill": True})
    await rig.trainer().succeeds()

    assert {line["groupsWithSignal"] for line in rig.metrics()} == {4}
    late = outcomes(rig)[10:]
    assert 0 < 5 * len(skipped(late, "NoSignal")) < len(skipped(late, "Resting"))


@pytest.mark.parametrize(("rows", "refill"), [(1, False), (3, True), (12, True)])
async def test_a_dataset_with_no_signal_at_all_fills_its_batches_and_says_so(rig, rows, refill):
    rig.set(training={"steps": 10}, rollout={"refill": refill})
    rig.task.rows, rig.task.reward = rows, lambda row, tokens: 0.0
    report = await rig.trainer().succeeds()

    assert report.notice.reason == "NoSignal"
    assert rig.metrics()[-1]["skippedPrompts"]["Resting"] > 10
    rig.assert_whole_history()


async def test_prompts_that_can_no_longer_be_used_fail_the_job_although_they_rest(rig):
    trainer = await run_to(rig, 10)
    rig.task.prompt = lambda row: [row] * 64
    trainer.child.awake.set()
    assert "model.maxLength" in await trainer.fails("InvalidPrompts")


@pytest.mark.parametrize("refill", [False, True])
async def test_a_row_that_is_never_scored_rests_but_not_one_with_a_flaky_reward(rig, refill):
    calls = itertools.count()

    def flaky(row, tokens):
        if row == 0 or (row == 2 and next(calls) % 2):
            broken("the grader answers 503")
        return reward(row, tokens)

    rig.set(rollout={"refill": refill})
    rig.task.reward = flaky
    await rig.trainer().succeeds()

    history = outcomes(rig)
    resting = Counter(skipped(history, "Resting"))
    assert 1 < Counter(skipped(history, "RewardFailed"))[0] < resting[0]
    assert set(resting) == {0, 4, 6, 8, 10}
    rig.assert_whole_history()


async def test_a_change_of_curriculum_is_recorded_and_keeps_the_place_in_the_dataset(rig):
    for steps, curriculum in (10, "Uniform"), (25, "Adaptive"), (STEPS, "Uniform"):
        rig.set(dataset={"curriculum": curriculum}, training={"steps": steps})
        report = await rig.trainer().succeeds()

    assert [warning.reason for warning in report.warnings] == ["RunChanged"]
    recipes = lines(rig.output / "recipe.jsonl")
    assert recipes[1]["changes"] == ['dataset.curriculum (from "Uniform" to "Adaptive")']
    history = outcomes(rig)
    assert skipped(history[10:25], "Resting")
    assert not skipped(history[:10] + history[25:], "Resting")
    rig.assert_whole_history()


@pytest.mark.parametrize(("rows", "inherits"), [(12, True), (16, False)])
async def test_resume_from_inherits_the_curriculum_only_for_the_same_rows(rig, rows, inherits):
    rig.set(training={"steps": 10})
    await rig.trainer().succeeds()
    rig.set(checkpoint={"resumeFrom": str(rig.output)}, training={"steps": 13})
    rig.output, rig.task.rows = rig.folder / "second", rows
    await rig.trainer().succeeds()
    assert bool(skipped(outcomes(rig)[10:], "Resting")) == inherits
