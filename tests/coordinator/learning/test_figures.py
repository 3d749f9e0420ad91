"""The figures that show how a run learns, against its own samples."""

import asyncio
import math
from dataclasses import replace
from statistics import fmean, pstdev, stdev

import numpy as np
import pytest

from rljob.coordinator.checks import mismatch
from rljob.core.errors import JobError, Reason
from rljob.replicas.sampler import GroupSampler
from rljob.store import folder
from rljob.store.reader import FolderReader
from rljob.store.samples import sample_files
from rljob.telemetry import highlights, records
from tests.fakes.learner import FakeLearner
from tests.rig import lines


def uneven(rig):
    """Give each episode a length of its own, and two rewards."""
    episode = rig.task._episode

    def changed(row, turn):
        kept = 1 + (row + int(turn.tokens[0])) % len(turn.tokens)
        finish = "length" if kept == len(turn.tokens) else "stop"
        logprobs = np.full(kept, -kept, np.float32)
        one = episode(
            row, replace(turn, tokens=turn.tokens[:kept], logprobs=logprobs, finish=finish)
        )
        return replace(one, rewards={"r": one.reward, "length": kept, "r/further": 1})

    rig.task._episode = changed


async def test_a_steps_figures_are_those_of_its_samples(rig):
    rollout = {"promptsPerStep": 10, "samplesPerPrompt": 4, "maxTokens": 40}
    rig.set(training={"steps": 2}, rollout=rollout, output={"saveRollouts": True})
    uneven(rig)
    await rig.replica()
    await rig.trainer().succeeds()
    line, samples = rig.metrics()[1], lines(rig.output / "rollouts/step-000002.jsonl")
    rewards, advantages, lengths = (
        sorted(one[key] for one in samples) for key in ("reward", "advantage", "length")
    )
    assert lengths == sorted(len(one["completion"]) for one in samples)
    assert len(set(lengths)) > 10 and len(set(rewards)) > 10
    expected = {
        "rewardStd": pstdev(rewards),
        "minReward": rewards[0],
        "maxReward": rewards[-1],
        "advantageStd": pstdev(advantages),
        "minCompletionLength": lengths[0],
        "completionLength": fmean(lengths),
        "p95CompletionLength": lengths[37],  # 38 of 40 are 95%
        "maxCompletionLength": lengths[-1],
        "sampledEntropy": sum(length**2 for length in lengths) / sum(lengths),
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert not (rig.output / "groups").exists()


async def test_an_evaluations_figures_are_those_of_its_samples(rig):
    sets = [{"name": "test", "samplesPerPrompt": 3, "temperature": 1}]
    rig.set(training={"steps": 1}, evaluation={"datasets": sets})
    uneven(rig)
    await rig.replica()
    (result,) = (await rig.trainer().succeeds()).progress.evaluation
    samples = lines(rig.output / "evaluation/step-000001-test.jsonl")
    of_prompts = [fmean(one["reward"] for one in samples[at : at + 3]) for at in range(0, 15, 3)]
    lengths = [one["length"] for one in samples]
    assert result.standard_error == pytest.approx(stdev(of_prompts) / math.sqrt(5), abs=1e-6)
    assert result.standard_error > 0
    assert result.rewards == pytest.approx({"r": result.reward, "length": fmean(lengths)})
    assert result.completion_length == pytest.approx(fmean(lengths), abs=0.01)
    assert result.max_completion_length == max(lengths)
    assert 0 < result.truncated == pytest.approx(lengths.count(4) / 15, abs=1e-6)


class Unmeasuring(FakeLearner):
    """Some steps of so quick a learner are on-policy, and their mismatch would put draws off."""

    def update(self, *args):
        update = super().update(*args)
        del update.metrics["mismatchKL"]
        return update


@pytest.mark.parametrize("kind", ["LoRA", "Full", "replay"])
async def test_the_samplers_mismatch_is_measured_under_the_version_that_is_trained(
    rig, monkeypatch, kind
):
    monkeypatch.setattr(mismatch, "MOST_WAITED", math.inf)
    monkeypatch.setattr(mismatch, "PATIENCE_SECONDS", 600)
    rig.draw_fresh_samples()
    replay = kind == "replay"
    if replay:
        rig.make_moe()
    training = {"steps": 100_000, "weights": "LoRA" if replay else kind}
    rig.set(training=training, routerReplay={"enabled": replay}, rollout={"maxTokens": 8})
    engine = (await rig.replica(routing=replay)).engine
    engine.token_seconds = lambda prompt: 0.002
    trainer = rig.trainer(learner=Unmeasuring())
    while len(trainer.learner.measured) < 3:
        await trainer.reaches(trainer.report.progress.step + 1)
    await rig.edit(training={"steps": trainer.report.progress.step + 1})
    await trainer.succeeds()

    history, measured = rig.metrics(), trainer.learner.measured
    for step, data in measured.items():
        assert len(data) == 4 and all((one.routing is not None) == replay for one in data)
        # The fake engine's tokens count its version in thousands.
        assert {token // 1000 for one in data for token in one.tokens[one.trained]} == {step - 1}
    assert min(np.diff(sorted(measured))) >= 5
    assert {line["step"] for line in history if "samplerKL" in line} == set(measured)
    assert {len(samples) for samples in trainer.learner.samples} == {8}  # none is trained on


@pytest.mark.parametrize("fault", ["refused", "lost", "stop"])
async def test_a_fault_in_those_samples_costs_only_the_figure(rig, monkeypatch, fault):
    rig.draw_fresh_samples()
    monkeypatch.setattr(mismatch, "PATIENCE_SECONDS", 0.01 if fault == "lost" else 600)
    generate, asked = GroupSampler.generate, asyncio.Event()

    async def faulty(sampler, request):
        if request.n == mismatch.COMPLETIONS:
            asked.set()
            if fault == "refused":
                raise JobError(Reason.GENERATION_REFUSED, "replica-1 answers 400")
            await asyncio.Event().wait()
        return await generate(sampler, request)

    monkeypatch.setattr(GroupSampler, "generate", faulty)
    rig.set(training={"steps": 100_000})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.002
    trainer = rig.trainer(learner=Unmeasuring())
    await asked.wait()
    if fault != "stop":
        await trainer.reaches(trainer.report.progress.step + 3)
    trainer.stop.set()
    _, report = await trainer.ends()
    assert report.state == "Stopped" and report.progress.checkpoint.step == report.progress.step
    assert not trainer.learner.measured


async def test_an_on_policy_run_needs_no_samples_for_that(rig):
    rig.draw_fresh_samples()
    rig.set(sync={"maxStaleness": 0})
    engine = (await rig.replica()).engine
    await rig.trainer().succeeds()
    assert all("samplerKL" in line for line in rig.metrics()) and len(engine.rollouts) == 8 * 4


async def test_each_step_keeps_whole_groups_and_old_steps_are_thinned_out(rig, monkeypatch):
    monkeypatch.setattr(folder, "RECENT_GROUPS", 3)
    monkeypatch.setattr(folder, "OLDER_GROUPS", 4)
    rig.set(training={"steps": 19}, rollout={"promptsPerStep": 8, "samplesPerPrompt": 3})
    await rig.replica()
    await rig.trainer().succeeds()
    files = sample_files(FolderReader(str(rig.output)))
    assert [file.step for file in files] == [1, 8, 16, 17, 18, 19]
    for file in files:
        samples, line = lines(rig.output / file.path), rig.metrics()[file.step - 1]
        rewards, rows = ([one[key] for one in samples] for key in ("reward", "row"))
        assert (min(rewards), max(rewards)) == (line["minReward"], line["maxReward"])
        assert {rows.count(row) for row in rows} == {3} and len(set(rows)) <= 3


def test_a_step_that_has_lost_its_groups_never_gets_them_back():
    for last in (*range(1, 1700), 99_999, 100_000, 102_401):
        kept = folder.steps_with_groups(last)
        assert kept - folder.steps_with_groups(last - 1) == {last} and len(kept) <= 501


def test_groups_are_shortened_only_where_they_do_not_fit():
    def group(row, reward, characters):
        one = {"row": row, "reward": reward, "error": None, "completion": "x" * characters}
        return [one] * 4

    worst, best = group(0, 0, 200_000), group(1, 1, 200_000)
    text = highlights.whole_groups([best, worst])
    assert len(text) <= highlights.GROUPS_BYTES
    assert text.startswith(records.rollouts([worst])) and text.count(b"characters left out") == 4
