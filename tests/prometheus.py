"""A real Prometheus and its promtool, and the manual's table of metrics."""

import contextlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from rljob.api.wire import Report
from rljob.telemetry.history import StepHistory
from rljob.telemetry.prometheus import RunCollector, RunState

MANUAL = Path(__file__).parents[1] / "docs/reference/metrics.md"


def require(program):
    if not shutil.which(program):
        pytest.skip(f"needs `{program}` on PATH; `make test` provides it")
    return program


def promtool(*args, stdin=None):
    command = [require("promtool"), *map(str, args)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def ours(text):
    """Of a scrape, the lines that are not vLLM's."""
    return "".join(re.findall(r"^(?:# \w+ )?rljob_.*\n", text, re.MULTILINE))


def exported(text):
    """As the manual writes them: `name{label,label}`."""
    found = set()
    for family in text_string_to_metric_families(ours(text)):
        labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
        name = family.name + "_total" * (family.type == "counter")
        found.add(f"{name}{{{','.join(labels)}}}" if labels else name)
    return {name for name in found if not re.search("_process_|_created", name)}


def documented(section):
    """The names in the first column of the table below that heading."""
    text = re.search(rf"^#+ {section}\n(.*?)^#", MANUAL.read_text(), re.MULTILINE | re.DOTALL)[1]
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}


WARNED = {"step": 0, "warnings": [{"reason": "RewardGamed", "step": 0, "message": ""}]}
"""A line of metrics that gives the gauge of warnings a sample."""


def whole_recipe():
    """The metrics of a run with a warm start, a teacher and a mix. Only `math` has a reward."""
    progress = {
        "warmStart": {"step": 50, "steps": 50, "loss": 0.25, "secondsRemaining": 0},
        "evaluation": [{"name": "test", "step": 0, "teacherKL": 0.75}],
    }
    datasets = {"math": {"reward": 0, "teacherKL": 1}, "chat": {"reward": None, "teacherKL": 2}}
    report, history = (
        Report(attempt=1, generation=1, state="Running", progress=progress),
        StepHistory(),
    )
    history.lines.append({"step": 1, "teacherKL": 1.5, "datasets": datasets})
    registry = CollectorRegistry()
    registry.register(RunCollector(lambda: RunState(report, history, 8, [], [], [], {}, {}, {})))
    return registry


class Prometheus:
    def __init__(self, client):
        self._client = client

    async def get(self, path, **params):
        try:
            response = await self._client.get(f"/api/v1/{path}", params=params)
        except httpx.TransportError:
            return None
        assert response.status_code in (200, 503), response.text  # 503 while it starts
        return response.json()["data"] if response.is_success else None

    async def query(self, expression):
        data = await self.get("query", query=expression)
        return [one for one in data["result"] if one["value"][1] != "NaN"] if data else []


@contextlib.asynccontextmanager
async def prometheus(folder, config):
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen(
        [require("prometheus"), *flags, "--log.level=warn"], cwd=folder
    ) as server:
        try:
            async with httpx.AsyncClient(
                base_url=f"http://{address}", trust_env=False, timeout=60
            ) as client:
                yield Prometheus(client)
        finally:
            server.kill()
