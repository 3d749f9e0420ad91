"""The real wandb library, against a small server on loopback, and offline."""

import asyncio
import json
import sys

import psutil
import pytest

from rljob.core import serving
from rljob.local.process import loopback, url
from rljob.telemetry.trackers import tracking
from rljob.telemetry.trackers.worker import NO_TELEMETRY
from tests.rig import until
from tests.trackers.helpers import (
    HELD_OUT,
    WARM_LOSS,
    after_a_warm_start,
    assert_table,
    curves,
    killed_after_step_6,
    pause,
    warning,
)
from tests.trackers.wandb_server import WandbServer

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
async def server(rig, monkeypatch):
    server, sock = WandbServer(), loopback()
    monkeypatch.setenv("WANDB_BASE_URL", url(sock))
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    monkeypatch.setenv("WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL", "0.1")
    for client in ("FILE_STREAM", "FILE_TRANSFER", "GRAPHQL"):
        for bound in ("MIN", "MAX"):
            monkeypatch.setenv(f"WANDB_X_{client}_RETRY_WAIT_{bound}_SECONDS", "0.2")
    rig.set(output={"trackers": {"wandb": {"project": "sums"}}})
    async with serving.serve(server.app(), sock):
        yield server


async def test_a_resumed_job_continues_its_run_and_sends_repeated_steps_again(
    rig, server, monkeypatch
):
    after_a_warm_start(monkeypatch)

    def has_step_6():
        return (
            len(server.points("reward")) == 6
            and len(server.points(HELD_OUT)) == 2
            and len(server.tables()) == 3
            and all(
                json.loads(run["summary"]).get("rljob.training") == rig.metrics()[-1]["time"]
                for run in server.runs.values()
            )
        )

    await killed_after_step_6(rig, has_step_6)
    assert not (await rig.trainer().succeeds()).warnings
    (run,) = server.runs.values()
    assert (run["project"], run["displayName"], run["exitcode"]) == ("sums", "run", 0)
    assert [step for step, _ in server.points("reward")] == [*range(1, 7), *range(5, 9)]
    for name, points in curves(rig).items():
        assert dict(server.points(name)) == dict(points)
    assert server.points("warmStart/loss", axis="warmStart/step") == WARM_LOSS
    config = json.loads(run["config"])
    assert config["training"]["value"]["steps"] == 8 and "hunter2" not in run["config"]
    assert list(server.tables()) == [1, 3, 6, 8]
    for step, table in server.tables().items():
        assert_table(rig, step, *table)


async def test_an_outage_is_a_warning_and_what_it_missed_is_sent_later(rig, server, monkeypatch):
    trainer = pause(rig.trainer(), after=3)
    await until(lambda: len(server.points("reward")) == 3 and 3 in server.tables())
    (core,) = (one for one in psutil.Process().children(True) if one.name() == "wandb-core")
    assert "--no-observability" in core.cmdline()  # it reports no errors to its makers
    server.down = True
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "CHECK_SECONDS", 0)
        patch.setattr(tracking, "CALL_SECONDS", 1)
        pause(trainer, after=6).child.awake.set()
        await trainer.reaches(6)
        await warning(trainer, "WandbFailing")
        server.down = False
    trainer.child.awake.set()
    await trainer.succeeds()
    assert len(server.runs) == 1 and sorted(server.tables()) == [1, 3, 6, 8]
    for name, points in curves(rig).items():
        assert dict(server.points(name)) == dict(points)


async def test_offline_its_file_is_kept_with_the_run_for_wandb_sync(rig, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    after_a_warm_start(monkeypatch)
    rig.set(training={"steps": 4})
    assert not (await rig.trainer().succeeds()).warnings
    assert not server.paths
    monkeypatch.delenv("WANDB_MODE")
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    (folder,) = rig.output.glob("wandb/*")
    command = (sys.executable, "-m", "wandb", "sync", str(folder))
    sync = await asyncio.create_subprocess_exec(*command, cwd=rig.folder)
    assert await sync.wait() == 0
    for name, points in curves(rig).items():
        assert server.points(name) == points
    axes = server.axes()
    assert (axes["warmStart/loss"], axes.get("reward", axes.get("*"))) == ("warmStart/step", "step")


async def test_without_a_key_training_goes_on_and_the_warning_says_so(rig, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    rig.set(training={"steps": 1})
    report = await rig.trainer().succeeds()
    assert (
        report.warnings[-1].reason == "WandbIncomplete" and "API key" in report.warnings[-1].message
    )
