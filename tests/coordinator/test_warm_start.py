"""Supervised steps before RL: their rows, their checkpoints, and when replicas are wanted."""

import asyncio
import json
from collections import Counter

import numpy as np
import pytest

from rljob.core.errors import Reason, SkipRow
from rljob.core.learner import Update
from rljob.core.types import Datum
from tests.fakes.learner import FakeLearner
from tests.rig import lines, until

ROWS, STEPS, BATCH = 7, 12, 3


class Demonstrations:
    rows, notes, broken = ROWS, (), ()

    async def data(self, row):
        if row in self.broken:
            raise SkipRow(Reason.PROMPT_TOO_LONG, f"demos.jsonl, line {row + 1}: too long")
        zeros = np.zeros(2, np.float32)
        return [Datum(np.int32([row, 1]), np.arange(2) > 0, zeros + 1, zeros, supervised=True)]


class Pupil(FakeLearner):
    """Its checkpoints also hold the rows of each supervised step."""

    def __init__(self):
        super().__init__()
        self.shown, self.warm_rates = [], set()

    def start(self, spec, commit, checkpoint):
        super().start(spec, commit, checkpoint)
        self.shown = json.loads((checkpoint / "shown").read_text()) if checkpoint else []

    def update(self, training, step, last):
        if self.pending and not self.pending[0].supervised:
            return super().update(training, step, last)
        assert step == len(self.shown) + 1 and not self.steps
        self.shown.append([int(datum.tokens[0]) for datum in self.pending])
        self.warm_rates.add((training.learning_rate, training.warmup_steps, training.schedule))
        self.pending = []
        return Update(self.finite, len(self.shown[-1]), {"loss": 1 / step})

    def save(self, folder):
        super().save(folder)
        (folder / "shown").write_text(json.dumps(self.shown))


@pytest.fixture
def rig(rig):
    rig.task.demonstrations = Demonstrations()
    warm = {"dataset": {"source": "demos.jsonl"}, "steps": STEPS, "batchSize": BATCH}
    rig.set(warmStart=warm, training={"steps": 3, "warmupSteps": 2}, checkpoint={"everySteps": 5})
    return rig


def paced(rig, seconds, **options):
    """A trainer whose every update takes so long."""
    trainer = rig.trainer(learner=Pupil(), **options)
    call = trainer.child.call

    async def slowly(method, *args):
        await asyncio.sleep(seconds * (method.__name__ == "update"))
        return await call(method, *args)

    trainer.child.call = slowly
    return trainer


async def shows(trainer, condition):
    await until(lambda: (warm := trainer.report.progress.warm_start) and condition(warm), 1e4, 0.1)
    return trainer.report


async def reaches(trainer, step):
    return await shows(trainer, lambda warm: warm.step >= step)


def supervised_steps(output):
    return [line["step"] for line in lines(output / "warmstart.jsonl")]


async def test_it_comes_before_step_1_and_every_epoch_has_every_row(rig):
    rig.set(evaluation={"datasets": [{"name": "test"}]})
    replica, trainer = await rig.replica(), paced(rig, 1)
    report = await reaches(trainer, 4)
    assert (report.state, report.progress.progress) == ("Running", "warm start 4/12")
    assert (report.notice.reason, report.applying) == ("WarmStart", None)
    assert report.progress.warm_start.loss == 0.25 and not replica.engine.rollouts

    report = await trainer.succeeds()
    rig.assert_whole_history()
    assert (report.progress.progress, report.progress.warm_start.step) == ("3/3", STEPS)
    rows = [row for step in trainer.learner.shown for row in step]
    epochs = [tuple(rows[start : start + ROWS]) for start in range(0, 5 * ROWS, ROWS)]
    assert {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(ROWS))}
    assert len(set(epochs)) == 5 and trainer.learner.warm_rates == {(1e-4, 0, "Constant")}
    history = lines(rig.output / "warmstart.jsonl")
    assert [(line["step"], line["loss"]) for line in history] == [(n, 1 / n) for n in range(1, 13)]
    assert (rig.output / "evaluation/step-000000.json").exists()


@pytest.mark.parametrize(("more", "first"), [({}, 7), ({"sharedGPU": {"mode": "DRA"}}, STEPS)])
async def test_replicas_are_wanted_only_near_its_end(rig, more, first):
    rig.set(**more)
    trainer = paced(rig, 55)
    await shows(trainer, lambda warm: warm.replicas_wanted)
    assert trainer.report.progress.warm_start.step == first
    await reaches(trainer, STEPS)
    await trainer.says("NoReplicas")
    assert trainer.report.state == "Running"
    assert trainer.attempt.metrics.get_sample_value("rljob_last_step_timestamp_seconds") is None


@pytest.mark.parametrize("end", ["kill", "stop"])
async def test_an_interrupted_warm_start_goes_on_with_the_same_rows(rig, end):
    await rig.replica()
    whole = rig.trainer(learner=Pupil(), output=rig.folder / "whole")
    await whole.succeeds()

    trainer = paced(rig, 1)
    await reaches(trainer, 7)
    if end == "kill":
        await trainer.attempt._running.recorder.flush()
        await trainer.kill()
    else:
        trainer.stop.set()
        assert (await trainer.ends())[1].state == "Stopped"
    saved = 5 if end == "kill" else len(trainer.learner.shown)
    assert (rig.output / f"checkpoints/step-000000-warmstart-{saved:06}-attempt-2").exists()

    resumed = paced(rig, 1)
    assert (await reaches(resumed, 1)).progress.warm_start.step == saved
    await resumed.succeeds()
    assert resumed.learner.shown == whole.learner.shown
    assert supervised_steps(rig.output) == [*range(1, STEPS + 1)]
    rig.assert_whole_history()


async def test_after_a_step_of_rl_it_is_never_repeated(rig):
    await rig.replica()
    await rig.trainer(learner=Pupil()).succeeds()
    rig.set(training={"steps": 5})
    trainer = rig.trainer(learner=Pupil())
    report = await trainer.succeeds()
    assert not trainer.learner.warm_rates and report.progress.warm_start.replicas_wanted
    assert supervised_steps(rig.output) == [*range(1, STEPS + 1)]
    rig.assert_whole_history()


async def test_alone_it_needs_no_replica_and_other_runs_can_go_on_from_it(rig):
    rig.set(training={"steps": 0})
    for _ in range(2):  # the second finds it finished
        report = await rig.trainer(learner=Pupil()).succeeds()
        assert not report.progress.warm_start.replicas_wanted and not report.warnings
        assert report.progress.progress == "warm start 12/12"
        assert (rig.output / "adapter/adapter_config.json").exists() and not rig.metrics()
        assert supervised_steps(rig.output) == [*range(1, STEPS + 1)]

    rig.set(checkpoint={"resumeFrom": str(rig.output)}, warmStart={"steps": 4})
    refusal = await rig.trainer(output=rig.folder / "fewer").fails("InvalidResume")
    assert "warmStart.steps must be at least 12" in refusal

    await rig.replica()
    rig.set(training={"steps": 2}, warmStart={"steps": STEPS + 2})
    trainer = rig.trainer(learner=Pupil(), output=rig.folder / "more")
    await trainer.succeeds()
    assert (len(trainer.learner.shown), len(trainer.learner.steps)) == (STEPS + 2, 2)
    assert supervised_steps(rig.folder / "more") == [*range(1, STEPS + 3)]


async def test_a_longer_warm_start_in_a_finished_folder_is_evaluated_anew(rig):
    rig.set(training={"steps": 0}, evaluation={"datasets": [{"name": "test"}]})
    engine, counts = (await rig.replica()).engine, []
    for steps in (4, 4, 6):
        rig.set(warmStart={"steps": steps})
        await rig.trainer(learner=Pupil()).succeeds()
        counts.append(len(engine.rollouts))
    assert counts == [5, 5, 10]


async def test_a_job_that_gets_no_replica_can_be_edited_to_end_with_its_warm_start(rig):
    trainer = rig.trainer(learner=Pupil())
    await trainer.says("NoReplicas")
    await asyncio.sleep(5)
    await rig.edit(training={"steps": 0})
    await trainer.succeeds()
    assert (rig.output / "adapter/adapter_config.json").exists()


async def test_a_job_can_be_only_an_evaluation_of_another_runs_checkpoint(rig):
    del rig.settings["warmStart"]
    await rig.replica()
    await rig.trainer().succeeds()
    rig.set(training={"steps": 0}, evaluation={"datasets": [{"name": "test"}]})
    for step, name in (0, "base"), (0, "base"), (3, "trained"):
        if step:
            rig.set(checkpoint={"resumeFrom": str(rig.output)})
        trainer = rig.trainer(output=rig.folder / name)
        (result,) = (await trainer.succeeds()).progress.evaluation
        assert (result.step, result.prompts) == (step, 5) and not trainer.learner.samples


async def test_a_row_that_cannot_be_used_is_counted_and_named(rig):
    rig.set(training={"steps": 0}, warmStart={"steps": ROWS})
    rig.task.demonstrations.broken = {2}
    trainer = rig.trainer(learner=Pupil())
    (warning,) = (await trainer.succeeds()).warnings
    assert warning.reason == "DemonstrationSkipped" and "line 3: too long" in warning.message
    shown = Counter(row for step in trainer.learner.shown for row in step)
    assert shown == dict.fromkeys({*range(ROWS)} - {2}, BATCH)
    assert sum(line["skippedRows"] for line in lines(rig.output / "warmstart.jsonl")) == BATCH


async def test_a_warm_start_that_teaches_nothing_fails(rig):
    diverged = Pupil()
    diverged.finite = False
    assert "warmStart.learningRate" in await rig.trainer(learner=diverged).fails("NotFinite")

    rig.set(warmStart={"steps": 100})
    rig.task.demonstrations.broken = range(ROWS)
    trainer = rig.trainer(learner=Pupil(), output=rig.folder / "empty")
    assert "too long" in await trainer.fails("InvalidDataset")
