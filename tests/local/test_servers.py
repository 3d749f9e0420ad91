"""When `rljob run` starts the replicas and the teacher's, with a trainer that only reports."""

import asyncio
import json
import os
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from rljob.core.concurrency import cancel
from rljob.core.errors import JobError
from rljob.local import replica as replica_module
from rljob.local import runner as runner_module
from rljob.local.process import Program
from rljob.local.runner import Runner
from tests.engines import require_vllm
from tests.local.test_placement import TEACHER, WARM_START, spec_of
from tests.models import tiny_model
from tests.rig import until
from tests.runs.test_replica import VLLM

CPU = {"gpus": 0}
TRAINER = """
import json, os, pathlib, socket, sys
flags = dict(word.split("=", 1) for word in sys.argv[1:])
output, listener = pathlib.Path(flags["--output"]), socket.socket(fileno=int(flags["--fd"]))
(output / "told").write_text(json.dumps([os.environ["RLJOB_TOKEN"], flags.get("--teacher")]))
while not (output / "end").exists():
    with listener.accept()[0] as peer:
        warm_start = dict(steps=1, replicasWanted=(output / "wanted").exists())
        report = dict(attempt=1, generation=1, state="Running", progress=dict(warmStart=warm_start))
        if peer.recv(1 << 16).startswith(b"GET /v1/report"):
            peer.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps(report).encode())
"""


@pytest.fixture
async def start(short_path, monkeypatch):
    """Starts a run, and gives its task and its reports. `vllm` is the script to use for that."""
    tasks = []

    def program(command, *rest, **options):
        return Program([sys.executable, "-c", TRAINER, *command[4:]], *rest, **options)

    def start(vllm=None, **spec):
        if vllm:
            (short_path / "vllm").write_text(vllm)
            (short_path / "vllm").chmod(0o755)
            monkeypatch.setenv("PATH", str(short_path), prepend=os.pathsep)
        runner, reports = Runner(spec_of(CPU, CPU, **spec), *[short_path] * 3), []
        tasks.append(asyncio.create_task(runner.run(asyncio.Event(), reports.append)))
        return tasks[-1], reports

    monkeypatch.setattr(runner_module, "Program", program)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    yield start
    await cancel(tasks)


async def score(folder, task, **body):
    """Asks the teacher as the trainer was told to, and waits for it."""
    await until(lambda: (folder / "told").exists() and (folder / "told").read_text())
    token, url = json.loads((folder / "told").read_text())
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=120) as client:
        while (response := await client.post(f"{url}/completions", json=body)).status_code == 503:
            assert not task.done(), task.result()
            await asyncio.sleep(0.2)
    return response.raise_for_status().json()


def server_logs(folder):
    return sorted(path.name for path in folder.glob("logs/*-*.log"))


@pytest.mark.slow
async def test_servers_start_when_wanted_and_a_killed_teacher_comes_back(start, short_path, caplog):
    vllm = VLLM.replace("tests.fakes.engine", "tests.fakes.echo_engine")
    task, reports = start(vllm, warmStart=WARM_START, teacher=TEACHER | CPU)
    await until(lambda: len(reports) > 1)
    assert not server_logs(short_path)
    (short_path / "wanted").touch()
    assert await score(short_path, task, prompt=[1]) == {"prompt": [1]}
    names = [f"{n}-0-{part}.log" for n in ("inference", "teacher") for part in ("sidecar", "vllm")]
    assert server_logs(short_path) == names

    (short_path / "wanted").unlink()  # as after a restart of the trainer
    seen = len(reports)
    await until(lambda: len(reports) > seen + 4)  # for the runner to have probed the teacher
    address = str(short_path / "teacher-0.sock")
    (engine,) = (child for child in psutil.Process().children() if address in child.cmdline())
    engine.kill()
    await until(lambda: "restarting the vLLM of teacher-0" in caplog.text)
    assert await score(short_path, task, prompt=[2]) == {"prompt": [2]}


async def test_a_teacher_that_cannot_start_ends_the_run_with_its_words(start):
    vllm = "#!/bin/sh\necho 'OSError: no such model'"  # the policy's waits for its sidecar's file
    task, _ = start(vllm, teacher=TEACHER | CPU)
    with pytest.raises(JobError, match=r"no such model \(see .*teacher-0-vllm.log"):
        await task


async def test_a_job_that_is_only_a_warm_start_needs_no_vllm(start, short_path, monkeypatch):
    monkeypatch.setattr(replica_module.shutil, "which", lambda *_, **__: None)
    with pytest.raises(JobError, match="no `vllm`"):
        start(warmStart=WARM_START)
    task, reports = start(warmStart=WARM_START, training={"steps": 0})
    await until(lambda: reports)
    (short_path / "end").touch()
    await task
    assert not server_logs(short_path)


@pytest.mark.vllm
async def test_a_real_teacher_scores_the_longest_prompt(start, short_path):
    require_vllm()
    model = str(tiny_model(short_path / "model"))
    policy = {"name": "/unused", "dtype": "float32", "maxLength": 64}
    task, _ = start(model=policy, teacher={"model": model} | CPU)
    tokens = list(range(63))
    reply = await score(
        short_path, task, model=model, prompt=tokens, max_tokens=1, prompt_logprobs=0
    )
    rows = reply["choices"][0]["prompt_logprobs"]
    assert all(rows[token][str(token)]["logprob"] < 0 for token in tokens[1:])
