"""Held-out sets, beside training."""

import asyncio
import errno
import json
from dataclasses import replace

import pytest

from rljob.core.errors import Reason, SkipRow
from rljob.store.folder import RunFolder
from tests.rig import lines, until

HELD_OUT = 500
"""The fake task's held-out rows start here."""


@pytest.fixture(autouse=True)
def evaluated(rig):
    sets = [{"name": "test", "samplesPerPrompt": 4, "temperature": 1, "passReward": 3}]
    rig.set(evaluation={"everySteps": 3, "datasets": sets}, checkpoint={"keep": 1})


def results(rig):
    paths = sorted(rig.output.glob("evaluation/*.json"))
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
    (file,) = rig.output.glob("evaluation/step-000003-*.jsonl")
    kept = [(one["step"], one["row"], one["version"], one["reward"]) for one in lines(file)]
    assert kept == [(3, HELD_OUT + row, 3, 3) for row in range(5) for _ in range(4)]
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


def skip_rows(rig, skipped):
    """Skip the held-out rows for which `skipped(row)` holds, as too long."""

    async def before_scoring(row):
        if row >= HELD_OUT and skipped(row):
            raise SkipRow(Reason.PROMPT_TOO_LONG, "the prompt has 99 tokens")

    rig.task.before_scoring = before_scoring


def warning(report, reason):
    (found,) = (one.message for one in report.warnings if one.reason == reason)
    return found


@pytest.mark.parametrize(("usable", "best"), [(0, None), (1, None), (4, 2)])
async def test_a_partial_result_counts_its_prompts_warns_and_needs_most_to_be_best(
    rig, usable, best
):
    rig.set(training={"steps": 2}, evaluation={"datasets": [{"name": "a"}, {"name": "b"}]})
    skip_rows(rig, lambda row: row >= HELD_OUT + usable)
    await rig.replica()
    report = await rig.trainer().succeeds()

    assert report.progress.checkpoint.best_step == best
    assert {(one["prompts"], one["totalPrompts"]) for one in results(rig)} == {(usable, 5)}
    message = warning(report, "EvaluationPartial")
    for words in (f"a at step 0 rests on {usable} of 5", "b at step 0", "has 99 tokens"):
        assert words in message
    assert ("too few to pick the best" in message) == (best is None)


@pytest.mark.parametrize("offset", [0, -5])
async def test_a_step_is_not_the_best_because_its_hardest_prompt_went_unscored(rig, offset):
    def reward(row, tokens):
        version = tokens[-1] // 1000
        if row == HELD_OUT and version == 3:
            raise RuntimeError("timed out")
        return {3: 1.0, 6: 0.9}.get(version, 0.0) + offset

    rig.task.reward = reward
    await rig.replica()
    report = await rig.trainer().succeeds()

    assert report.progress.checkpoint.best_step == 6
    assert "4 of 5 prompts and 16 of 20 samples: timed out" in warning(report, "EvaluationPartial")


async def test_pass_on_names_the_reward_that_decides_a_pass(rig):
    sets = [{"name": "sum"}, {"name": "right", "passOn": "r"}]
    rig.set(training={"steps": 1}, evaluation={"datasets": sets})
    episode = rig.task._episode

    def with_bonus(row, turn):
        right = {} if row == HELD_OUT + 4 else {"r": float(row == HELD_OUT)}
        return replace(episode(row, turn), reward=1.0, rewards=right | {"format": 1.0})

    rig.task._episode = with_bonus
    await rig.replica()
    report = await rig.trainer().succeeds()

    figures = [
        (r.reward, r.prompts, r.pass_at_k, r.pass_prompts) for r in report.progress.evaluation
    ]
    assert figures == [(1, 5, 1, 5), (1, 5, 0.25, 4)]
    assert "passOn names r, which did not apply" in warning(report, "EvaluationPartial")


def test_pass_on_must_name_a_reward(rig):
    for name in ("other", "environment"):
        with pytest.raises(ValueError, match="passOn must be the name of one of rewards"):
            rig.set(evaluation={"datasets": [{"name": "test", "passOn": name}]})
    assert rig.set(environment={"factory": "m:E"}).spec.evaluation.datasets[0].pass_on == name


@pytest.mark.parametrize("write", ["write", "announce_evaluation"])
async def test_a_result_that_cannot_be_written_is_written_later(rig, monkeypatch, write):
    original, full = getattr(RunFolder, write), True

    def failing(folder, first, *rest):
        if full and (isinstance(first, bytes) or first.startswith("evaluation/")):
            raise OSError(errno.ENOSPC, "No space left on device")
        original(folder, first, *rest)

    monkeypatch.setattr(RunFolder, write, failing)
    monkeypatch.setattr("rljob.coordinator.evaluation.RETRY_SECONDS", 0.01, raising=False)
    rig.set(training={"steps": 100_000})
    await rig.replica()
    trainer = rig.trainer()
    await trainer.reaches(4)
    await until(lambda: [one for one in trainer.attempt.evaluations.latest if one.step])
    full = False
    await until((rig.output / "evaluation/step-000000.json").exists, seconds=20)
    await until(lambda: "EvaluationNotSaved" not in trainer.attempt.notices.holdups)
    assert [result["step"] for result in results(rig)][:2] == [0, 3]
    announced = lines(trainer.attempt.folder.local_evaluations)
    assert [one[0]["step"] for one in announced][:2] == [0, 3]


@pytest.mark.parametrize("damage", ['[{"name": "test", "st', "", "[]"])
async def test_a_resume_ignores_stray_files_and_names_a_damaged_result(rig, damage):
    rig.task.reward = lambda row, tokens: -abs(float(tokens[-1] // 1000) - 3)
    await rig.replica()
    await rig.trainer().succeeds()
    folder = rig.output / "evaluation"
    (folder / ".DS_Store").write_bytes(b"\0\1Bud1")
    (folder / "step-000006.json.swp").write_text("an editor's")
    (folder / "plots").mkdir()
    (folder / "step-000003.json").write_text(damage)
    rig.set(training={"steps": 10})
    report = await rig.trainer().succeeds()

    lost = warning(report, "EvaluationLost")
    assert lost == "evaluation/step-000003.json is damaged, and is left out"
    assert (rig.output / "checkpoints/step-000003-attempt-1").exists(), "it may be the best"


async def test_a_group_has_its_steps_priority_and_an_evaluation_the_newest_open_batchs(rig):
    engine = (await rig.replica()).engine
    trainer = rig.trainer()
    await trainer.succeeds()
    trained = [(row, step) for step, rows in enumerate(trainer.learner.steps, 1) for row in rows]
    assert {sent for sent in engine.priorities if sent[0] < HELD_OUT} == set(trained)
    held_out = [priority for row, priority in engine.priorities if row >= HELD_OUT]
    assert min(held_out) >= 3 and max(held_out) == 8 + 3
