"""Checkpoints and the result of a run with full weights."""

import asyncio
import errno
import json
import shutil
import threading
from pathlib import Path

import fsspec
import pytest

from rljob.learner import unfinished
from rljob.store.backends import Backend
from rljob.store.folder import RunFolder
from rljob.store.layout import shard_file
from tests.fakes.learner import FakeLearner
from tests.rig import lines, until

SHARD = shard_file(1, 1)
NO_SPACE = OSError(errno.ENOSPC, "No space left on device")


class Saver(FakeLearner):
    """Leaves the checkpoints of the steps in `slow` unfinished, and fails those in `failing`."""

    def __init__(self, slow=(), failing=()):
        super().__init__()
        self.slow, self.failing = slow, list(failing)
        self.saves, self.most_folders, self.restored = [], 0, []

    def start(self, spec, commit, checkpoint):
        super().start(spec, commit, None)
        if checkpoint:
            self.restored = sorted(path.name for path in checkpoint.iterdir() if path.is_dir())
            self.steps = json.loads((checkpoint / "training" / SHARD).read_text())

    def save(self, folder):
        self.folder, step = folder, len(self.steps)
        self.saves.append(step)
        self.most_folders = max(self.most_folders, len(list(folder.parent.glob("checkpoint-*"))))
        unfinished.begin(folder)
        for name in "model/config.json", f"model/{SHARD}", f"training/{SHARD}":
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(self.steps))
        if step in self.failing:
            self.failing.remove(step)
            unfinished.end(folder, NO_SPACE)
        elif step not in self.slow:
            unfinished.end(folder)


@pytest.fixture(autouse=True)
async def full(rig):
    rig.set(training={"weights": "Full", "steps": 4}, checkpoint={"everySteps": 2})
    await rig.replica()


def checkpoints(rig):
    return sorted(path.name for path in rig.output.glob("checkpoints/*"))


def result_steps(rig):
    return len(json.loads((rig.output / "model" / SHARD).read_text()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_the_result_is_a_model_and_each_step_is_saved_once(rig):
    rig.set(lora={"rank": 4, "experts": True})
    report = await rig.trainer(learner=(learner := Saver())).succeeds()
    assert learner.saves == [2, 4] and learner.most_folders == 1
    assert result_steps(rig) == 4 and not (rig.output / "adapter").exists()
    last = rig.output / "checkpoints/step-000004-attempt-1"
    assert json.loads((last / "manifest.json").read_text())["format"] == 2
    assert json.loads((rig.output / "run.json").read_text())["format"] == 1
    (warning,) = report.warnings
    assert warning.reason == "LoraIgnored" and "lora.rank, lora.experts" in warning.message


async def test_a_resume_fetches_no_model_and_ignores_lora(rig):
    await rig.trainer(learner=Saver()).succeeds()
    rig.set(training={"steps": 6}, lora={"rank": 4})
    report = await rig.trainer(learner=(learner := Saver())).succeeds()
    assert learner.restored == ["training"]
    assert not (rig.folder / "scratch-2/restored/training").exists()
    assert [warning.reason for warning in report.warnings] == ["LoraIgnored"]
    assert result_steps(rig) == 6 and "lora." not in (rig.output / "recipe.jsonl").read_text()


@pytest.mark.parametrize("own", [True, False])
async def test_lora_does_not_continue_full_weights(rig, own):
    await rig.trainer(learner=Saver()).succeeds()
    before = contents(rig.output)
    rig.set(training={"weights": "LoRA", "steps": 6})
    rig.set(checkpoint={} if own else {"resumeFrom": str(rig.output)})
    message = await rig.trainer(output=None if own else rig.folder / "new").fails("InvalidResume")
    assert "training.weights is LoRA, but the checkpoint has Full" in message
    assert contents(rig.output) == before and not list(rig.folder.glob("*/restored/training"))


async def test_a_finished_run_keeps_a_whole_model_and_mends_a_damaged_one(rig, monkeypatch):
    def small_only(storage, name, read=Backend.read):
        assert not name.endswith(".safetensors")
        return read(storage, name)

    monkeypatch.setattr(Backend, "read", small_only)
    await rig.trainer(learner=Saver()).succeeds()
    (mine := rig.output / "model/README.md").write_text("mine")
    await rig.trainer(learner=Saver()).succeeds()
    assert mine.exists()
    (rig.output / "model" / SHARD).write_text("[]")
    await rig.trainer(learner=Saver()).succeeds()
    assert result_steps(rig) == 4

    shutil.rmtree(rig.output / "checkpoints")
    (rig.output / "status.json").unlink()
    assert "model.name takes its model" in await rig.trainer().fails("InvalidResume")


async def test_a_bucket_gets_the_manifest_and_the_config_last(rig, monkeypatch):
    store, sent = fsspec.filesystem("memory"), []
    put_file = type(store).put_file

    def noted(self, source, target):
        put_file(self, source, target)
        sent.append(target.partition("/run/")[2])

    monkeypatch.setattr(type(store), "put_file", noted)
    await rig.trainer(learner=Saver(), output=f"memory://{rig.folder.name}/run").succeeds()
    assert [name for name in sent if name.startswith("model/")][-1] == "model/config.json"
    assert [name for name in sent if "step-000004" in name][-1].endswith("/manifest.json")


@pytest.mark.parametrize("held_by", ["the learner", "the storage"])
async def test_only_the_next_checkpoint_waits_for_a_slow_one(rig, monkeypatch, held_by):
    freed, save = threading.Event(), RunFolder.save
    monkeypatch.setattr("rljob.telemetry.recorder.PATIENCE_SECONDS", 0.05)
    if held_by == "the storage":
        monkeypatch.setattr(RunFolder, "save", lambda *args: freed.wait(300) and save(*args))
    rig.set(training={"steps": 21}, checkpoint={"everySteps": 10})
    trainer = rig.trainer(learner=(learner := Saver(slow=[10] * (held_by == "the learner"))))
    try:
        await trainer.says("StorageSlow", "checkpoint.everySteps")
        await until(lambda: (rig.output / "metrics.jsonl").read_text().count("\n") == 20)
        assert learner.saves == [10] and not checkpoints(rig)
    finally:
        freed.set()
    if learner.slow:
        unfinished.end(learner.folder)
    await trainer.succeeds()
    assert learner.saves == [10, 20, 21] and learner.most_folders == 1
    assert len(lines(rig.output / "checkpoints/step-000010-attempt-1/metrics.jsonl")) == 10
    assert rig.metrics()[-1]["storageWaitSeconds"] > 0


async def test_a_stop_waits_for_the_checkpoint_under_way_and_for_its_own(rig):
    rig.set(training={"steps": 100}, checkpoint={"everySteps": 10})
    trainer = rig.trainer(learner=(learner := Saver(slow=[10])))
    await trainer.reaches(12)
    trainer.stop.set()
    await asyncio.wait([trainer.task], timeout=0.1)
    unfinished.end(learner.folder)
    _, report = await trainer.ends()
    assert (report.state, report.notice) == ("Stopped", None)
    assert checkpoints(rig) == [f"step-{n:06}-attempt-1" for n in (10, len(learner.steps))]


async def test_training_goes_on_after_a_checkpoint_that_the_learner_could_not_write(rig):
    trainer = rig.trainer(learner=(learner := Saver(slow=[4], failing=[2])))
    await trainer.says("CheckpointFailed", "step 2 was not saved: the trainer cannot write it")
    await until(lambda: learner.saves == [2, 4])
    unfinished.end(learner.folder)
    assert (await trainer.succeeds()).notice is None
    assert checkpoints(rig) == ["step-000004-attempt-1"] and learner.most_folders == 1


async def test_a_final_checkpoint_is_written_again_but_not_for_ever(rig):
    rig.set(training={"steps": 3})
    code, report = await rig.trainer(learner=Saver(failing=[3] * 100)).ends()
    assert (code, report.notice.reason) == (1, "CheckpointFailed")
    assert "No space left" in report.notice.message and not (rig.output / "model").exists()

    await rig.trainer(learner=Saver(failing=[3])).succeeds()
    assert result_steps(rig) == 3


async def test_a_stop_ends_the_tries_at_a_result_that_the_storage_refuses(rig, monkeypatch):
    def replace(path, target, replace=Path.replace):
        if target == rig.output / "model":
            raise NO_SPACE
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    trainer = rig.trainer(learner=(learner := Saver()))
    await trainer.says("CheckpointFailed")
    trainer.stop.set()
    _, report = await trainer.ends()
    assert (report.state, report.notice.reason) == ("Stopped", "CheckpointFailed")
    assert learner.saves == [2, 4]
