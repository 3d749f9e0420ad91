"""Held-out sets, beside training."""

import asyncio
import json

import pytest

from tests.rig import until

HELD_OUT = 500
"""The fake task's held-out rows start here."""


@pytest.fixture(autouse=True)
def evaluated(rig):
    sets = [{"name": "test", "samplesPerPrompt": 4, "temperature": 1, "passReward": 3}]
    rig.set(evaluation={"everySteps": 3, "datasets": sets}, checkpoint={"keep": 1})


def results(rig):
    paths = sorted((rig.output / "evaluation").iterdir())
    return [json.loads(path.read_text())[0] for path in paths]


async def test_each_evaluation_uses_one_version_while_training_goes_on(rig):
    rig.task.reward = lambda row, tokens: float(
        tokens[-1] // 1000 if row >= HELD_OUT else tokens[0]
    )
    scoring = asyncio.Event()

    async def hold_evaluation(row):
        if row >= HELD_OUT:
            await scoring.wait()

    rig.task.before_scoring = hold_evaluation
    engine = (await rig.replica()).engine
    trainer = rig.trainer()
    await trainer.reaches(8)
    assert trainer.report.progress.evaluation is None
    scoring.set()
    report = await trainer.succeeds()

    found = [(result["step"], result["reward"], result["passAtK"]) for result in results(rig)]
    assert found == [(0, 0, 0), (3, 3, 1), (6, 6, 1), (8, 8, 1)]
    assert report.progress.evaluation[0].step == 8
    await until(lambda: len(engine.rollouts) == 8 * 4 + 4 * 5)
    rig.assert_whole_history()


async def test_pass_at_k_counts_prompts_and_the_mean_counts_samples(rig):
    rig.set(training={"steps": 1})
    seen = []

    def reward(row, tokens):
        seen.append(row)
        if row == HELD_OUT + 4:
            raise RuntimeError("cannot be scored")
        return 4.0 if row == HELD_OUT and seen.count(row) % 4 == 1 else 0.0

    rig.task.reward = reward
    await rig.replica()
    (result,) = (await rig.trainer().succeeds()).progress.evaluation
    assert (result.reward, result.pass_at_k, result.k, result.unscored) == (0.25, 0.25, 4, 4)


async def test_the_best_checkpoint_is_kept_also_across_a_resume(rig):
    rig.task.reward = lambda row, tokens: (
        -abs(float(tokens[-1] // 1000) - 3) if row >= HELD_OUT else float(tokens[0])
    )
    await rig.replica()
    await rig.trainer().succeeds()
    rig.set(training={"steps": 11})
    report = await rig.trainer().succeeds()

    assert report.progress.checkpoint.best_step == 3
    kept = sorted(path.name for path in (rig.output / "checkpoints").iterdir())
    assert kept == ["step-000003-attempt-1", "step-000011-attempt-2"]
    assert [result["step"] for result in results(rig)] == [0, 3, 6, 8, 9, 11]


async def test_evaluation_takes_no_place_from_training(rig):
    rig.set(sync={"maxStaleness": 0}, rollout={"promptsPerStep": 1, "samplesPerPrompt": 8})
    engine = (await rig.replica()).engine
    engine.token_seconds = lambda prompt: 1000 * (prompt[0] >= HELD_OUT)
    await rig.trainer().reaches(8)
    assert len(engine.running) == 2


async def test_a_result_with_many_failed_rewards_is_void_and_never_the_best(rig):
    def reward(row, tokens):
        version = tokens[-1] // 1000
        if row > HELD_OUT and version == 3:
            raise RuntimeError("the grader is down")
        return {3: 1.0, 6: 0.9}.get(version, 0.0)

    rig.task.reward = reward
    await rig.replica()
    report = await rig.trainer().succeeds()

    assert [result["reward"] for result in results(rig)] == [0, None, 0.9, 0]
    assert report.progress.checkpoint.best_step == 6
    assert "the grader is down" in report.warnings[0].message


async def test_an_evaluation_that_a_stop_cut_off_is_named(rig):
    rig.set(training={"steps": 5})
    rig.task.before_scoring = lambda row: asyncio.sleep(1000 * (row >= HELD_OUT))
    await rig.replica()
    trainer = rig.trainer()
    await trainer.reaches(5)
    trainer.stop.set()
    await trainer.ends()
    del rig.task.before_scoring
    (warning,) = (await rig.trainer().succeeds()).warnings
    assert warning.message.endswith("step 0, 3")
