"""Runs the job in project/ with this Python's RLJob, through commands, files and HTTP alone."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import safetensors
import yaml

from tests.compatibility.common import (
    PROJECT,
    RELEASED,
    lines,
    members,
    metrics,
    request,
    routes,
    until,
)

COMMIT = "0123456789abcdef0123456789abcdef01234567"
TOKEN = "token"
STOPPED_AT, STEPS = 3, 6
ROUTES = {
    "coordinator": "/healthz /metrics /v1/report /v1/settings /v1/replicas /v1/adapters/x",
    "sidecar": "/healthz /readyz /engine/healthz /metrics /v1/adapters/x /v1/adapters/x/generate",
    "chat": "/v1/models /v1/chat/completions /v1/completions",
}


class Desk:
    """A folder with the project, and a hub cache that holds the recorded model."""

    def __init__(self, folder):
        self.folder, self.held = folder, folder / "held"
        cached = folder / "hub/models--example--tiny"
        shutil.copytree(RELEASED / "model", cached / "snapshots" / COMMIT)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(COMMIT)
        shutil.copytree(PROJECT, folder / "project", ignore=shutil.ignore_patterns("__pycache__"))
        self.held.mkdir()
        self.environment = os.environ | {
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
            "HELD_ROWS": str(self.held),
            "KUBECONFIG": str(folder / "no-cluster"),
            "RLJOB_TOKEN": TOKEN,
            "RLJOB_CHAT_TOKEN": TOKEN,
        }

    def copy(self, run):
        return shutil.copytree(RELEASED / run, self.folder / run)

    def rljob(self, *words):
        command = [sys.executable, "-m", "rljob.cli", *map(str, words)]
        return subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True
        )

    @contextlib.contextmanager
    def start(self, module, *words, **options):
        command = [sys.executable, "-m", module, *words]
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
            process.wait()

    def train(self, run, **options):
        return self.start("rljob.cli", "run", "project/job.yaml", f"--output={run}", **options)

    def hold(self, step):
        """Keeps a run from finishing `step`, which must be in the first epoch."""
        for _, row in lines(RELEASED / "finished/outcomes.jsonl")[step - 1]["trained"]:
            (self.held / str(row)).touch()

    def release(self):
        for file in self.held.iterdir():
            file.unlink()

    def wait_for(self, run, step, process):
        """Until the step is on record, with its checkpoint and evaluation."""

        def reached():
            file = self.folder / run / "status.json"
            status = json.loads(file.read_text()) if file.exists() else {}
            saved = status.get("checkpoint", {}).get("step")
            evaluated = [result["step"] for result in status.get("evaluation", [])]
            return (status.get("step"), saved, evaluated) == (step, STOPPED_AT, [STOPPED_AT])

        until(reached, process)

    @contextlib.contextmanager
    def coordinator(self, run, attempt, **changes):
        """Starts it with the flags of a trainer pod. It has no replica."""
        spec = yaml.safe_load((PROJECT / "job.yaml").read_text())["spec"]
        spec |= {section: spec[section] | fields for section, fields in changes.items()}
        (self.folder / "settings.json").write_text(json.dumps({"generation": 1, "spec": spec}))
        flags = ["--settings=settings.json", "--termination-log=termination-log"]
        flags += [f"--output={self.folder / run}", f"--code={self.folder / 'project'}"]
        flags += [f"--location=pvc://runs/{run}", f"--attempt={attempt}"]
        with (
            listener() as (fd, url),
            self.start("rljob.coordinator", *flags, f"--fd={fd}", pass_fds=[fd]) as process,
        ):
            yield process, url

    def ending(self, process):
        code = process.wait()
        return {"exitCode": code, "message": (self.folder / "termination-log").read_text()}


@contextlib.contextmanager
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock.fileno(), f"http://127.0.0.1:{sock.getsockname()[1]}"


def finish_without_steps(desk, run):
    """Resumes a stopped run that wants no more steps, so that it ends with what it restored."""
    with desk.coordinator(run, 2, training={"steps": STOPPED_AT}) as (process, _):
        return desk.ending(process)


def refuse_another_rank(desk, run):
    with desk.coordinator(run, 2, lora={"rank": 4}) as (process, _):
        return desk.ending(process)


def servers(desk, run, restored=False):
    """The routes and metrics of a coordinator and a sidecar, and how SIGTERM ends the former."""
    with (
        desk.coordinator(run, 2) as (coordinator, url),
        listener() as (fd, sidecar),
        listener() as (chat_fd, chat),
        desk.start(
            "rljob.sidecar",
            *("--name=replica", f"--url={sidecar}", f"--coordinator={url}", "--folder=adapters"),
            *(f"--engine={desk.folder}/no-engine", f"--fd={fd}", f"--chat-fd={chat_fd}"),
            pass_fds=[fd, chat_fd],
        ),
    ):
        urls = {"coordinator": url, "sidecar": sidecar, "chat": chat}
        found = {name: routes(urls[name], paths.split(), TOKEN) for name, paths in ROUTES.items()}
        types = {name: one["type"] for name, one in (metrics(url) | metrics(sidecar)).items()}

        def step():
            return request("GET", f"{url}/v1/report", TOKEN).json()["progress"]["step"]

        if restored:
            until(step, coordinator)
        coordinator.send_signal(signal.SIGTERM)
        return {"routes": found, "metrics": types}, desk.ending(coordinator)


def metrics_of(process):
    """Those of the coordinator and the sidecar that a `rljob run` has started."""
    found = {}
    for child in psutil.Process(process.pid).children():
        if {"rljob.coordinator", "rljob.sidecar"} & set(child.cmdline()):
            for sock in child.net_connections("tcp"):
                url = f"http://127.0.0.1:{sock.laddr.port}"
                if sock.status == "LISTEN" and request("GET", f"{url}/healthz").is_success:
                    found |= metrics(url)
    return found


def layout(run):
    """The keys in each file of a run's folder. Steps and attempts are taken out of the names."""
    found = {}
    for path in sorted(filter(lambda path: path.is_file(), run.rglob("*"))):
        name = re.sub(r"step-\d{6}", "step-N", str(path.relative_to(run)))
        found.setdefault(re.sub(r"(attempt-|attempts/)\d+", r"\1A", name), {}).update(_keys(path))
    return found


def _keys(path):
    match path.suffix:
        case ".json":
            return members(_paths(json.loads(path.read_text())))
        case ".jsonl":
            return members(_paths(lines(path)))
        case ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return {}


def _paths(value, above=""):
    if isinstance(value, list):
        return {path for item in value for path in _paths(item, above)}
    if isinstance(value, dict):
        below = (_paths(item, f"{above}{key}.") for key, item in value.items())
        return {f"{above}{key}" for key in value}.union(*below)
    return set()


def scores(desk):
    """What `rljob validate` says that the project's environment and reward give."""
    result = desk.rljob("validate", "project/job.yaml")
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"'.*' scores .*|\| .*", result.stdout)
