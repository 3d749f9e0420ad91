"""Rewards that fail, agree or stay away, and prompts that cannot be used."""

import numpy as np
import pytest

from tests.rig import lines, until


def broken(message):
    raise RuntimeError(message)


async def test_a_failed_sample_is_counted_and_never_trained_on(rig):
    rig.set(rollout={"samplesPerPrompt": 16}, training={"steps": 2}, output={"saveRollouts": True})
    rig.task.reward = lambda row, tokens: broken("odd") if tokens[0] % 4 == 1 else tokens[0] % 3
    await rig.replica()
    trainer = rig.trainer()
    report = await trainer.succeeds()

    rows = lines(rig.output / "rollouts/step-000001.jsonl")
    failed = [row for row in rows if row["completion"][0] % 4 == 1]
    assert {(row["reward"], row["advantage"]) for row in failed} == {(None, None)}
    assert rig.metrics()[0]["unscoredSamples"] == len(failed)
    assert len(trainer.learner.samples[0]) == 64 - len(failed)
    kept = [float(row["advantage"]) for row in rows if row not in failed]
    assert sum(kept) == pytest.approx(0)
    taught = [sample.advantages[0] for sample in trainer.learner.samples[0]]
    assert sorted(taught) == sorted(np.float32(kept))
    assert [warning.reason for warning in report.warnings] == ["SamplesUnscored"]


async def test_an_outage_stops_updates_says_why_and_costs_no_prompt(rig):
    rig.set(training={"steps": 12})
    await rig.replica()
    trainer = rig.trainer()
    down = []
    rig.task.reward = lambda row, tokens: (
        broken("the grader answers 503")
        if len(trainer.learner.steps) >= 2 and not down
        else tokens[0] % 9
    )
    assert "the grader answers 503" in await trainer.says("RewardsFailing")

    async def another_try_fails():
        failed = trainer.attempt._graded["failed"]
        await until(lambda: trainer.attempt._graded["failed"] > failed)

    await another_try_fails()
    step = len(trainer.learner.steps)
    await another_try_fails()
    await another_try_fails()
    assert len(trainer.learner.steps) == step < 12

    down.append("over")
    await trainer.succeeds()
    assert trainer.report.notice is None
    assert all(not line["skippedPrompts"] and not line["unscoredSamples"] for line in rig.metrics())
    rig.assert_whole_history()


async def test_an_environments_server_that_has_never_answered_is_waited_for(rig, monkeypatch):
    monkeypatch.setattr("rljob.coordinator.grading.TRIES_BEFORE_BLAMING_CODE", 0)
    rig.set(environment={"url": "ws://127.0.0.1:9"}, training={"steps": 1})
    rig.task.reward, reward = lambda row, tokens: broken("takes no connection"), rig.task.reward
    await rig.replica()
    trainer = rig.trainer()
    assert "takes no connection" in await trainer.says("RewardsFailing")
    rig.task.reward = reward
    await trainer.succeeds()


async def test_one_row_that_breaks_the_reward_is_skipped(rig):
    rig.set(sync={"maxStaleness": 0}, training={"steps": 6})
    rig.task.reward = lambda row, tokens: broken("KeyError: 'x'") if row == 3 else tokens[0] % 9
    await rig.replica()
    report = await rig.trainer().succeeds()

    skipped = [one for line in lines(rig.output / "outcomes.jsonl") for one in line["skipped"]]
    assert {(row, reason) for _, row, reason in skipped} == {(3, "RewardFailed")}
    assert "KeyError: 'x'" in report.warnings[0].message
    rig.assert_whole_history()


async def test_a_reward_that_never_works_fails_the_job(rig, monkeypatch):
    monkeypatch.setattr("rljob.coordinator.grading.TRIES_BEFORE_BLAMING_CODE", 2)
    rig.task.reward = lambda row, tokens: broken("NameError: name 'x' is not defined")
    await rig.replica()
    assert "NameError" in await rig.trainer().fails("InvalidReward")


async def test_a_task_with_no_signal_says_so(rig):
    rig.task.reward = lambda row, tokens: 0.1
    await rig.replica()
    trainer = rig.trainer()
    report = await trainer.succeeds()

    assert report.notice.reason == "NoSignal"
    assert {float(sample.advantages[0]) for step in trainer.learner.samples for sample in step} == {
        0.0
    }


async def test_refill_replaces_groups_with_no_signal(rig):
    rig.set(rollout={"refill": True})
    rig.task.reward = lambda row, tokens: float(tokens[0]) if row % 2 else 1.0
    await rig.replica()
    await rig.trainer().succeeds()

    assert {line["groupsWithSignal"] for line in rig.metrics()} == {4}
    assert sum(line["skippedPrompts"].get("NoSignal", 0) for line in rig.metrics()) > 20
    rig.assert_whole_history()


async def test_an_over_long_prompt_is_counted_and_never_sent(rig):
    rig.task.prompt = lambda row: [row] * (64 if row == 5 else 3)
    engine = (await rig.replica()).engine
    await rig.trainer().succeeds()

    assert any(line["skippedPrompts"] == {"PromptTooLong": 1} for line in rig.metrics())
    assert len(engine.rollouts) == 8 * 4
    rig.assert_whole_history()


async def test_prompts_that_are_all_too_long_fail_the_job(rig):
    rig.task.prompt = lambda row: [row] * 64
    await rig.replica()
    assert "model.maxLength" in await rig.trainer().fails("InvalidPrompts")


@pytest.mark.parametrize(
    "content", [[{"logprob": -9999.0}] * 4, [{"logprob": None}] * 4, [{"logprob": -1}], None]
)
async def test_a_token_with_no_true_logprob_is_never_trained_on(rig, content):
    rig.set(training={"steps": 2})
    engine = (await rig.replica()).engine
    spoilt = [{"logprobs": {"content": content}}]
    engine.spoil = lambda choice: choice.update(spoilt.pop() if spoilt else {})
    await rig.trainer().succeeds()

    assert sum(line["skippedPrompts"].get("InvalidLogprobs", 0) for line in rig.metrics()) == 1
    rig.assert_whole_history()
