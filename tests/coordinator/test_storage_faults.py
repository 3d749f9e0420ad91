"""Storage and the hub, when they are slow, full or away."""

import errno
import json
import threading
from pathlib import Path

import botocore.exceptions
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rljob.models import hub
from rljob.store.folder import RunFolder
from tests.fakes.learner import FakeLearner
from tests.rig import until


class Flaky(MemoryFileSystem):
    """An object store whose outage, like that of s3fs, is no OSError."""

    protocol = "flaky"
    down = False

    def ls(self, *args, **options):
        if Flaky.down:
            raise RuntimeError("Could not connect to the endpoint URL")
        return super().ls(*args, **options)


def full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
async def running(rig, monkeypatch):
    monkeypatch.setattr("rljob.coordinator.admission.RETRY_SECONDS", 0.05)
    rig.set(training={"steps": 100_000}, checkpoint={"everySteps": 2})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.01


async def test_training_goes_on_through_an_outage_and_a_restart_waits_for_its_end(rig, monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    output = f"flaky://{rig.folder.name}"
    trainer = rig.trainer(output=output)
    await trainer.reaches(5)
    await trainer.attempt._loop.recorder.flush()
    monkeypatch.setattr(Flaky, "down", True)
    await trainer.reaches(len(trainer.learner.steps) + 10)
    assert "Could not connect" in trainer.report.notice.message

    await trainer.kill()
    trainer = rig.trainer(output=output)
    await trainer.says("StorageFailing", "Could not connect")
    monkeypatch.setattr(Flaky, "down", False)
    await trainer.reaches(20)


async def test_a_hung_write_shows_on_the_status_and_so_do_the_steps_since(rig, monkeypatch):
    freed, save = threading.Event(), RunFolder.save
    monkeypatch.setattr("rljob.telemetry.recorder.PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(RunFolder, "save", lambda *args: freed.wait(300) and save(*args))
    trainer = rig.trainer()
    try:
        await trainer.reaches(4)
        await trainer.says("StorageSlow")
        assert trainer.report.progress.step == len(trainer.learner.steps)
    finally:
        freed.set()
    await trainer.reaches(20)


async def test_a_stop_that_could_not_save_says_so(rig, monkeypatch):
    monkeypatch.setattr(RunFolder, "save", full)
    trainer = rig.trainer()
    await trainer.reaches(1)
    trainer.stop.set()
    _, report = await trainer.ends()
    assert (report.state, report.notice.reason) == ("Stopped", "CheckpointFailed")


async def test_a_slow_status_does_not_replace_the_last_one(rig, monkeypatch):
    begun, overtaken, landed = (threading.Event() for _ in range(3))
    write = RunFolder.write_status

    def slow(folder, status):
        if status.phase == "Suspended":
            write(folder, status)
            overtaken.set()
        elif status.phase == "Running":
            begun.set()
            overtaken.wait(2)
            write(folder, status)
            landed.set()

    monkeypatch.setattr("rljob.coordinator.main.STATUS_SECONDS", 0.05)
    monkeypatch.setattr(RunFolder, "write_status", slow)
    trainer = rig.trainer()
    await until(begun.is_set)
    trainer.stop.set()
    await trainer.ends()
    await until(landed.is_set)
    assert json.loads((rig.output / "status.json").read_text())["phase"] == "Suspended"


async def test_a_last_status_that_cannot_be_written_is_logged(rig, monkeypatch, caplog):
    monkeypatch.setattr(RunFolder, "write_status", full)
    rig.set(training={"steps": 2})
    await rig.trainer().succeeds()
    assert "status.json does not say Succeeded: [Errno 28]" in caplog.text


async def test_an_edit_during_a_wait_for_the_hub_reaches_the_learners_start(rig, monkeypatch):
    asked, answer, read_config = threading.Event(), threading.Event(), hub.read_config
    fractions = []

    def slow(*args):
        asked.set()
        answer.wait(60)
        return read_config(*args)

    class Learner(FakeLearner):
        def start(self, spec, commit, checkpoint):
            fractions.append(spec.inference.gpu_memory_fraction)

    monkeypatch.setattr(hub, "read_config", slow)
    trainer = rig.trainer(learner=Learner())
    await until(asked.is_set)
    await rig.edit(inference={"gpuMemoryFraction": 0.3})
    answer.set()
    await trainer.reaches(1)
    assert fractions == [0.3]


async def test_after_a_full_disk_every_step_has_its_records(rig, monkeypatch):
    rig.set(output={"saveRollouts": True})
    trainer = rig.trainer()
    await trainer.reaches(3)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        await trainer.reaches(15)
        assert "No space left" in trainer.report.notice.message
    await rig.edit(training={"steps": 25})
    await trainer.succeeds()
    rig.assert_whole_history()
    assert len(list(rig.output.glob("rollouts/*"))) == 25


async def test_a_history_that_someone_has_touched_is_mended(rig):
    rig.set(training={"steps": 14})
    trainer = rig.trainer()
    await trainer.reaches(2)
    trainer.child.awake.clear()  # or the run may end first
    await trainer.attempt._loop.recorder.flush()
    with (rig.output / "metrics.jsonl").open("a") as file:
        file.write("\n")
    await rig.edit(training={"steps": 15})
    trainer.child.awake.set()
    await trainer.succeeds()
    rig.assert_whole_history()


async def test_what_a_step_uploads_does_not_grow_with_the_run(rig, monkeypatch):
    sent, put_file = [], MemoryFileSystem.put_file

    def counted(store, source, target):
        if target.endswith("/run/metrics.jsonl"):
            sent.append(Path(source).stat().st_size)
        return put_file(store, source, target)

    monkeypatch.setattr(MemoryFileSystem, "put_file", counted)
    monkeypatch.setattr("rljob.store.backends.ALLOWANCE_BYTES", 1000, raising=False)
    rig.set(training={"steps": 150}, checkpoint={"everySteps": 1000})
    await rig.trainer(output=f"memory://{rig.folder.name}/run").succeeds()
    stored = fsspec.filesystem("memory").cat_file(f"/{rig.folder.name}/run/metrics.jsonl")
    assert len(stored.splitlines()) == 150
    assert sum(sent) < 10 * len(stored)  # all of it at each step would be 75 times


async def test_a_lasting_lack_of_signal_hides_no_fault(rig, monkeypatch):
    def broken(row, tokens):
        raise RuntimeError("the grader is down")

    rig.task.reward = lambda row, tokens: 1
    trainer = rig.trainer()
    await trainer.says("NoSignal")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        await trainer.reaches(trainer.report.progress.step + 15)
        assert trainer.report.notice.reason in ("StorageFailing", "CheckpointFailed")
    rig.task.reward = broken
    await trainer.says("RewardsFailing")


@pytest.mark.parametrize("where", ["/run/", "/"], ids=["the storage", "the trainer's disk too"])
async def test_rollouts_that_never_fit_do_not_cost_the_result(rig, monkeypatch, where):
    def write(path, data, write=Path.write_bytes):
        if where in str(path) and "rollouts" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write)
    rig.set(training={"steps": 3}, output={"saveRollouts": True})
    assert [one.reason for one in (await rig.trainer().succeeds()).warnings] == ["RolloutsLost"]
    rig.assert_whole_history()


async def test_a_certificate_that_is_not_trusted_is_not_waited_for(rig, monkeypatch):
    def refuse(*_, **__):
        raise botocore.exceptions.SSLError(endpoint_url="s3", error="[CERTIFICATE_VERIFY_FAILED]")

    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    assert "CERTIFICATE" in await rig.trainer(output="memory://run").fails("InvalidStorage")
