"""Runs that start from another's checkpoint: to evaluate it with no learner, or to train on."""

import asyncio
import errno
import json
import shutil

import pytest

from rljob.cli.runs.fetch import fetch
from rljob.cli.sources import RunSource
from rljob.core.errors import Reason
from rljob.store.backends import files
from rljob.store.folder import RunFolder
from rljob.view.comparison import ComparedRun, differences
from tests.fakes.learner import FakeLearner
from tests.rig import lines

HELD_OUT = 500
NO_LEARNER = {
    "training": {"steps": 0},
    "evaluation": {"standalone": True},
    "sync": {"verify": False},
    "trainer": {"gpus": 0},
}
WITH_LEARNER = {"evaluation": {"standalone": False}, "trainer": {"gpus": 1}}


@pytest.fixture
async def parent(rig, request):
    """A finished run with checkpoints of steps 3, 6 and 8. Step 3 is its best."""

    def reward(row, tokens):
        version = int(tokens[-1]) // 1000
        return float(tokens[0]) if row < HELD_OUT else 20.0 - version if version else 0.0

    rig.task.reward = reward
    rig.set(
        training={"weights": getattr(request, "param", "LoRA")},
        evaluation={"everySteps": 3, "datasets": [{"name": "test"}]},
    )
    await rig.replica()
    assert (await rig.trainer().succeeds()).progress.checkpoint.best_step == 3
    return rig.output


def evaluator(rig, output="eval", fetched=None, **checkpoint):
    async def export_stored(policy, folder):
        learner = FakeLearner()
        learner.full = policy.spec.training.full_weights
        if policy.checkpoint:
            (weights,) = policy.checkpoint.glob("*/*.safetensors")
            learner.steps = json.loads(weights.read_text())
            (fetched if fetched is not None else []).extend(files(policy.checkpoint))
        return learner.export(folder, None)

    async def start_learner():
        raise AssertionError("it has a learner")

    rig.set(**NO_LEARNER, checkpoint=checkpoint)
    parts = {"export_stored": export_stored, "start_learner": start_learner}
    return rig.trainer(output=rig.folder / output, **parts)


def rewards(folder):
    results = [json.loads(path.read_text())[0] for path in sorted(folder.glob("evaluation/*.json"))]
    return {result["step"]: result["reward"] for result in results}


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


@pytest.mark.parametrize("parent", ["LoRA", "Full"], indirect=True)
async def test_a_checkpoint_is_evaluated_with_no_learner_and_its_run_is_left_alone(rig, parent):
    before, own, fetched = contents(parent), rig.folder / "eval", []
    report = await evaluator(rig, fetched=fetched, resumeFrom=str(parent), resumeStep=6).succeeds()
    assert rewards(own) == {6: rewards(parent)[6]} == {6: report.progress.evaluation[0].reward}
    assert len(lines(own / "evaluation/step-000006-test.jsonl")) == 5
    assert {name.partition("/")[0] for name in fetched} == {
        "state.json",
        "model" if rig.full else "adapter",
    }
    assert (report.progress.progress, report.warnings, report.notice) == ("0/0", [], None)
    assert not {"checkpoints", "adapter", "model"} & {path.name for path in own.iterdir()}
    assert contents(parent) == before


async def test_a_finished_evaluation_is_kept_as_it_is(rig, parent):
    await evaluator(rig, resumeFrom=str(parent)).succeeds()
    before = contents(own := rig.folder / "eval")
    rig.task.reward = lambda row, tokens: 0.5
    assert (await evaluator(rig).succeeds()).progress.evaluation[0].reward == 12
    assert "checkpoint.resumeStep" in await evaluator(rig, resumeStep=6).fails("InvalidResume")
    shutil.rmtree(*parent.glob("checkpoints/step-000008-*"))
    assert "in the step" in await evaluator(rig, resumeStep=None).fails("InvalidResume")
    rig.set(training={"steps": 2}, **WITH_LEARNER, checkpoint={"resumeFrom": None})
    assert "a finished evaluation" in await rig.trainer(output=own).fails("InvalidResume")
    assert contents(own) == before


@pytest.mark.parametrize("verify", [False, True])
async def test_an_evaluation_records_its_own_recipe_and_has_not_changed(
    rig, parent, monkeypatch, verify
):
    runs = []
    for name in ("a", "b"):

        async def digests(*_, name=name):
            return {"rewards.py": name}

        monkeypatch.setattr(type(rig.task), "digests", digests)
        if verify:
            rig.set(training={"steps": 0}, checkpoint={"resumeFrom": str(parent)})
            trainer = rig.trainer(output=rig.folder / name)
        else:
            trainer = evaluator(rig, name, resumeFrom=str(parent))
        assert (await trainer.succeeds()).warnings == []
        runs.append(ComparedRun.load(name, contents(rig.folder / name)))
    assert differences(runs) == {"rewards.py": ["a", "b"]}


async def test_a_copy_whose_checkpoints_are_stale_is_not_cut_back(rig, parent):
    copy, (newest,) = rig.folder / "copy", parent.glob("checkpoints/step-000008-*")
    shutil.rmtree(newest)
    status = json.loads((parent / "status.json").read_text()) | {"phase": "Running"}
    (parent / "status.json").write_text(json.dumps(status))
    fetch(RunSource("run", str(parent)), copy, ["checkpoints"], everything=False)
    before = contents(copy)
    assert "fetch --with checkpoints" in await rig.trainer(output=copy).fails("InvalidResume")
    assert contents(copy) == before


async def test_an_evaluation_refuses_what_would_give_a_wrong_figure_or_lose_a_run(rig, parent):
    before = contents(parent)
    assert "holds a run that has trained" in await evaluator(rig, "run").fails("InvalidResume")
    assert contents(parent) == before
    pruned = evaluator(rig, resumeFrom=str(parent), resumeStep=5)
    assert "no checkpoint of step 5, but of 3, 6, 8" in await pruned.fails("InvalidResume")
    (weights,) = parent.glob("checkpoints/step-000006-*/adapter/*.safetensors")
    weights.write_text("[]")
    damaged = await evaluator(rig, resumeStep=6).fails("CheckpointsDamaged")
    assert "of step 6 is damaged" in damaged
    rig.set(training={"weights": "Full"})
    base = evaluator(rig, resumeFrom=None, resumeStep=None)
    assert "Use LoRA" in await base.fails("InvalidModel")


async def test_an_evaluation_shows_its_progress_and_ends_only_with_a_stored_result(
    rig, parent, monkeypatch
):
    scoring, write, away = asyncio.Event(), RunFolder.write, True

    async def hold_the_last(row):
        if row == HELD_OUT + 4:
            await scoring.wait()

    def failing_write(self, name, data):
        if away and name.startswith("evaluation/"):
            raise OSError(errno.ENOSPC, "full")
        write(self, name, data)

    monkeypatch.setattr(RunFolder, "write", failing_write)
    monkeypatch.setattr("rljob.coordinator.evaluation.RETRY_SECONDS", 0.01)
    rig.task.before_scoring = hold_the_last
    trainer = evaluator(rig, resumeFrom=str(parent))
    await trainer.says(Reason.EVALUATING, "test: 4 of 5 prompts")
    assert trainer.report.state == "Running"
    scoring.set()
    await trainer.says(Reason.EVALUATION_NOT_SAVED)
    away = False
    await trainer.succeeds()
    assert rewards(rig.folder / "eval") == {8: 12}

    def broken(row, tokens):
        raise RuntimeError("the grader is down")

    rig.task.reward = broken
    assert "the grader is down" in await evaluator(rig, "void").fails("EvaluationFailed")


@pytest.mark.parametrize(
    ("step", "evaluated"), [(None, [0, 3, 6, 8, 9, 10]), (6, [0, 3, 6, 9, 10])]
)
async def test_a_new_run_inherits_the_evaluations_but_its_best_is_its_own(
    rig, parent, step, evaluated
):
    own = rig.folder / "next"
    rig.set(training={"steps": 9}, checkpoint={"resumeFrom": str(parent), "resumeStep": step})
    first = await rig.trainer(output=own).succeeds()
    rig.set(training={"steps": 10})
    second = await rig.trainer(output=own).succeeds()
    assert rewards(own) == {one: one and 20 - one for one in evaluated}
    assert [line["step"] for line in lines(own / "metrics.jsonl")] == list(range(1, 11))
    for report in (first, second):
        assert report.progress.checkpoint.best_step == 9
        assert not {"RunChanged", "EvaluationLost"} & {one.reason for one in report.warnings}
