"""Whole runs on a mix of 3 to 1. To the fake task, math is rows 0 to 10, and code 11 to 15."""

import itertools
import json
from collections import Counter
from statistics import fmean

import pytest

from tests.coordinator.test_resume import kill_at
from tests.rig import lines

SIZES = {"math": 11, "code": 5}


def mix(**weights):
    parts = [{"name": name, "source": name, "weight": one} for name, one in weights.items()]
    return {"source": None, "mix": parts}


@pytest.fixture(autouse=True)
async def engine(rig):
    rig.set(dataset=mix(math=3, code=1), checkpoint={"everySteps": 5}, training={"steps": 24})
    rig.task.set_mix(**SIZES)
    engine = (await rig.replica()).engine
    engine.token_seconds = lambda prompt: 0.001 * (prompt[0] % 5) ** 2
    return engine


def outcomes(rig):
    return lines(rig.output / "outcomes.jsonl")


def reasons(rig, name):
    return Counter(one[2] for line in outcomes(rig) for one in line["skipped"] if one[3] == name)


def assert_ratio_and_one_outcome_each(rig):
    history = outcomes(rig)
    assert len(history) == rig.settings["training"]["steps"]
    for first, last in itertools.combinations(range(len(history) + 1), 2):
        counts = Counter(one[2] for line in history[first:last] for one in line["trained"])
        assert abs(counts["code"] - counts.total() / 4) < 1, (first, last, counts)
    entries = [one for line in history for one in line["trained"] + line["skipped"]]
    for name, size in SIZES.items():
        seen = Counter((one[0], one[1]) for one in entries if one[-1] == name)
        whole, rest = divmod(seen.total(), size)
        assert set(seen.values()) == {1}
        assert {(epoch, row) for epoch in range(whole) for row in range(size)} <= seen.keys()
        assert sum(epoch == whole for epoch, _ in seen) == rest
    # The fake learner's weights are the rows that it has trained on.
    weights = json.loads((rig.output / "adapter/adapter_model.safetensors").read_text())
    recorded = [{rig.task.mix[name][row] for _, row, name in line["trained"]} for line in history]
    assert list(map(set, weights)) == recorded


@pytest.mark.parametrize(("prompts", "staleness"), [(4, 0), (6, 2), (3, 1), (1, 2)])
async def test_the_ratio_holds_in_every_stretch_through_skips_and_kills(rig, prompts, staleness):
    rig.set(rollout={"promptsPerStep": prompts}, sync={"maxStaleness": staleness})
    rig.task.prompt = lambda row: [row] * (64 if row in (5, 12, 13) else 3)
    for step in (3, 7, 17):
        await kill_at(rig, step)
    report = await rig.trainer().succeeds()

    assert_ratio_and_one_outcome_each(rig)
    assert {len(line["trained"]) for line in outcomes(rig)} == {prompts}
    assert reasons(rig, "math")["PromptTooLong"] and reasons(rig, "code")["PromptTooLong"]
    assert all("of the dataset" in warning.message for warning in report.warnings)


@pytest.mark.parametrize("refill", [False, True])
async def test_the_ratio_holds_when_most_of_one_dataset_gives_no_signal(rig, refill):
    rig.set(dataset={"curriculum": "Adaptive"}, rollout={"promptsPerStep": 7, "refill": refill})
    varied = rig.task.reward
    rig.task.reward = lambda row, tokens: varied(row, tokens) if row <= 11 else 0.0
    for step in (7, 12):
        await kill_at(rig, step)
    await rig.trainer().succeeds()

    assert_ratio_and_one_outcome_each(rig)
    assert reasons(rig, "code")["Resting"] > 10 and not reasons(rig, "math")
    assert bool(reasons(rig, "code")["NoSignal"]) == refill
    assert (min(len(line["trained"]) for line in outcomes(rig)) == 7) == refill


async def test_a_killed_run_draws_what_a_calm_one_does(rig):
    rig.set(rollout={"promptsPerStep": 3}, training={"steps": 12})
    await kill_at(rig, 7)
    await rig.trainer().succeeds()
    rough, rig.output = outcomes(rig), rig.folder / "calm"
    await rig.trainer().succeeds()
    assert rough == outcomes(rig)


async def test_a_dataset_without_signal_spends_only_its_own_refills(rig):
    rig.set(rollout={"refill": True}, training={"steps": 3})
    varied = rig.task.reward
    rig.task.reward = lambda row, tokens: varied(row, tokens) if row < 11 else 0.0
    await rig.trainer().succeeds()
    assert reasons(rig, "code") == {"NoSignal": 3 * 4}


async def test_each_update_of_a_step_gets_the_mix(rig):
    rig.set(rollout={"promptsPerStep": 8}, training={"steps": 4, "updatesPerStep": 2})
    trainer = rig.trainer()
    await trainer.succeeds()
    of_code = [fmean(one.tokens[0] >= 11 for one in update) for update in trainer.learner.samples]
    assert of_code == [0.25] * 8


async def test_records_name_the_dataset_and_no_two_groups_share_a_seed(rig, engine):
    rig.set(rollout={"promptsPerStep": 3}, output={"saveRollouts": True}, training={"steps": 12})
    varied = rig.task.reward
    rig.task.reward = lambda row, tokens: varied(row, tokens) + 10 * (row >= 11)
    await rig.trainer().succeeds()

    assert {tuple(line["datasets"]) for line in rig.metrics()} == {("math",), ("code", "math")}
    for line in rig.metrics():
        samples = lines(rig.output / f"rollouts/step-{line['step']:06}.jsonl")
        assert line["datasets"].keys() == {one["dataset"] for one in samples}
        for name, figures in line["datasets"].items():
            own = [one for one in samples if one["dataset"] == name]
            assert all(one["prompt"] == f"prompt {rig.task.mix[name][one['row']]}" for one in own)
            assert figures == {
                "reward": pytest.approx(fmean(one["reward"] for one in own)),
                "rewards": {},
                "prompts": len(own) / 2,
                "epoch": max(one["epoch"] for one in own),
            }
    shown = [one["dataset"] for one in lines(rig.output / "samples.jsonl") if one["step"] == 12]
    assert shown == ["code", "code", "math", "math"]
    assert len({rollout["seed"] for rollout in engine.rollouts}) == 12 * 3


async def test_a_dataset_that_cannot_be_used_fails_the_job_by_name(rig):
    rig.task.prompt = lambda row: [row] * (64 if row >= 11 else 3)
    assert "every prompt of the dataset code" in await rig.trainer().fails("InvalidPrompts")


@pytest.mark.parametrize("change", ["weights", "rows", None])
async def test_another_mix_is_refused_and_begins_anew_in_a_run_that_continues(rig, change):
    rig.set(training={"steps": 8})
    await kill_at(rig, 6)
    rig.set(dataset=mix(math=2, code=2) if change == "weights" else mix(code=2, math=6))
    rig.task.set_mix(**SIZES | ({"code": 6} if change == "rows" else {}))
    if change:
        message = await rig.trainer().fails("InvalidResume")
        assert "the dataset has changed" in message
        assert change == "rows" or "dataset.mix[math].weight (from 3.0 to 2.0)" in message
    rig.set(checkpoint={"resumeFrom": str(rig.output)})
    rig.output = rig.folder / "second"
    await rig.trainer().succeeds()

    sixth = rig.metrics()[5]["datasets"]
    assert {figures["epoch"] for figures in sixth.values()} == {0 if change else 1}
    assert sixth["code"]["prompts"] == (2 if change == "weights" else 1)
