"""The real MLflow client, against MLflow's own server on loopback."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from urllib.parse import urlencode

import pytest

from rljob.local.process import loopback, url
from rljob.telemetry.trackers.worker import NO_TELEMETRY
from tests.trackers.helpers import (
    WARM_LOSS,
    after_a_warm_start,
    assert_table,
    curves,
    eventually,
    killed_after_step_6,
    pause,
    warning,
)

pytestmark = pytest.mark.slow


class Server:
    def __init__(self, process, address):
        self.process, self.url = process, address

    def call(self, path, body=None, **query):
        request = urllib.request.Request(
            f"{self.url}/api/2.0/mlflow/{path}?{urlencode(query)}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    def runs(self, experiment):
        known = self.call("experiments/search", {"max_results": 100})["experiments"]
        ids = [one["experiment_id"] for one in known if one["name"] == experiment]
        return self.call("runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []

    def tables(self, run):
        """Those that its pages would show, by step."""
        tags = {tag["key"]: tag["value"] for tag in run["data"]["tags"]}
        found = {}
        for entry in json.loads(tags.get("mlflow.loggedArtifacts", "[]")):
            query = urlencode({"run_id": run["info"]["run_id"], "path": entry["path"]})
            with urllib.request.urlopen(f"{self.url}/get-artifact?{query}", timeout=120) as file:
                table = json.load(file)
            found[table["data"][0][0]] = table["columns"], table["data"]
        return found

    def points(self, run, name):
        query = {"run_id": run["info"]["run_id"], "metric_key": name, "max_results": 1000}
        history = self.call("metrics/get-history", **query)["metrics"]
        history.sort(key=lambda one: one["timestamp"])
        return [(one["step"], one["value"]) for one in history]


@pytest.fixture(scope="module")
def server(tmp_path_factory, skinny):
    folder = tmp_path_factory.mktemp("mlflow")
    # What `mlflow server` starts, without its further workers.
    store = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(folder),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    with loopback() as sock:
        app = ("mlflow.server:app", "--interface=wsgi", f"--fd={sock.fileno()}")
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *app, "--log-level=warning"],
            env=os.environ | NO_TELEMETRY | store | {"HOME": str(folder), "PYTHONPATH": skinny},
            pass_fds=[sock.fileno()],
            cwd=folder,
        )
        server = Server(process, url(sock))
    try:
        server.runs("Default")
        yield server
    finally:
        process.kill()
        process.wait()


@pytest.fixture(autouse=True)
def quick_client(monkeypatch, skinny):
    monkeypatch.setenv("PYTHONPATH", skinny, prepend=os.pathsep)


def has_all_steps(rig, server, experiment, steps):
    def check():
        tags = [tag for run in server.runs(experiment) for tag in run["data"]["tags"]]
        lines = rig.metrics()
        return (
            len(lines) == steps
            and {"key": "rljob.training", "value": str(lines[-1]["time"])} in tags
        )

    return check


async def test_a_resumed_job_continues_its_run_and_sends_repeated_steps_again(
    rig, server, monkeypatch
):
    after_a_warm_start(monkeypatch)
    rig.set(output={"trackers": {"mlflow": {"trackingURI": server.url, "experiment": "resumed"}}})
    await killed_after_step_6(rig, has_all_steps(rig, server, "resumed", 6))
    rig.set(training={"learningRate": 0.5})  # MLflow refuses a changed parameter
    assert [one.reason for one in (await rig.trainer().succeeds()).warnings] == ["RunChanged"]
    (run,) = server.runs("resumed")
    assert (run["info"]["run_name"], run["info"]["status"]) == ("run", "FINISHED")
    assert [step for step, _ in server.points(run, "reward")] == [*range(1, 7), *range(5, 9)]
    for name, points in curves(rig).items():
        assert dict(server.points(run, name)) == dict(points)
    assert server.points(run, "warmStart/loss") == WARM_LOSS
    assert {"key": "training.steps", "value": "8"} in run["data"]["params"]
    assert "hunter2" not in json.dumps(run)
    tables = server.tables(run)
    assert list(tables) == [1, 3, 6, 8]
    for step, table in tables.items():
        assert_table(rig, step, *table)


async def test_an_artifact_store_out_of_reach_costs_only_the_tables(rig, server):
    (taken := rig.folder / "a-file").touch()
    server.call("experiments/create", {"name": "closed", "artifact_location": str(taken)})
    rig.set(output={"trackers": {"mlflow": {"trackingURI": server.url, "experiment": "closed"}}})
    (refusal,) = (await rig.trainer().succeeds()).warnings
    assert refusal.reason == "TablesRefused" and "output.trackers.completions" in refusal.message
    (run,) = server.runs("closed")
    assert run["info"]["status"] == "FINISHED" and not server.tables(run)
    assert server.points(run, "reward") == curves(rig)["reward"]


async def test_a_frozen_server_is_a_warning_and_catches_up(rig, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//user:hunter2@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    rig.set(output={"trackers": {"mlflow": {"experiment": "frozen", "name": "mine"}}})
    trainer = pause(rig.trainer(), after=3)
    await trainer.reaches(3)
    await eventually(has_all_steps(rig, server, "frozen", 3))
    trainer.attempt.notices.warnings.clear()
    server.process.send_signal(signal.SIGSTOP)
    try:
        pause(trainer, after=6).child.awake.set()
        await trainer.reaches(6)
        message = await warning(trainer, "MLflowFailing")
        assert "timeout" in message and "hunter2" not in message
    finally:
        server.process.send_signal(signal.SIGCONT)
    await eventually(has_all_steps(rig, server, "frozen", 6))
    trainer.stop.set()
    trainer.child.awake.set()
    await trainer.ends()
    (run,) = server.runs("frozen")
    assert (run["info"]["run_name"], run["info"]["status"]) == ("mine", "KILLED")
    for name, points in curves(rig).items():
        assert server.points(run, name) == points
    assert list(server.tables(run))[:3] == [1, 3, 6]
