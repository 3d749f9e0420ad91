"""A real coordinator with real sandbox programs, each started as its pod would start it."""

import json
import os
import signal
import subprocess
import sys

import httpx
import pytest

from rljob.api.agent import IS_READY, SANDBOX_TOKEN_VARIABLE, sandbox_command
from rljob.core.errors import Reason
from rljob.local.process import loopback, url
from rljob.task.agents import sandboxes
from rljob.task.agents.runner import SandboxPods
from rljob.task.task import Task
from tests.models import byte_tokenizer
from tests.rig import lines, until
from tests.task.agents.helpers import CLIENT
from tests.task.helpers import write

pytestmark = pytest.mark.slow
TOKEN = "sandbox-token"
AGENT = """
    import os, time
    from client import ask

    def solve(prompt, pause=0):
        first = ask(prompt)
        time.sleep(pause)
        second = ask(prompt, first, ",".join(sorted(os.listdir())))
        return ord((second["content"] or " ")[0])
"""


class Pods:
    def __init__(self, rig):
        self._rig, self._sock, self._processes = rig, loopback(), []
        self.url = url(self._sock)
        byte_tokenizer().save_pretrained(rig.model)
        self.code = rig.folder / "job"
        rows = [{"prompt": f"Row {number}"} for number in range(20)]
        write(self.code, {"agent.py": AGENT, "client.py": CLIENT, "rows.jsonl": rows, ".env": "x"})
        rig.settings |= {"dataset": {"source": "rows.jsonl"}, "rewards": []}
        agent = {"function": "agent:solve", "concurrency": 4, "sandbox": {"image": "python"}}
        rig.set(agent=agent, model={"maxLength": 256}, training={"steps": 4})

    async def replica(self):
        return await self._rig.replica(await self._rig.engine(max_length=256))

    def trainer(self):
        pods = SandboxPods(self._sock.dup, TOKEN)
        return self._rig.trainer(start_task=Task.start, code=self.code, pods=pods)

    def start(self, name):
        """With a Python that has none of our packages. SANDBOX_PYTHON may name another version."""
        (home := self._rig.folder / name).mkdir(exist_ok=True)
        python = os.environ.get("SANDBOX_PYTHON", sys._base_executable)
        command = [python, *sandbox_command(self.url, name)[1:]]
        environment = {SANDBOX_TOKEN_VARIABLE: TOKEN, "TMPDIR": str(home), "PATH": os.defpath}
        self._processes.append(subprocess.Popen(command, env=environment, cwd=home))
        return self._processes[-1]

    def is_ready(self, name):
        """As the pod's probe finds it."""
        (home := self._rig.folder / name).mkdir(exist_ok=True)
        probe = subprocess.run([sys.executable, "-c", IS_READY], env={"TMPDIR": str(home)})
        return not probe.returncode

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._sock.close()


@pytest.fixture
def pods(rig):
    yield (pods := Pods(rig))
    pods.close()


def agent_status(trainer):
    status = trainer.report.progress.agent
    return status.to_dict() if status else {}


def assert_each_prompt_once(rig, steps):
    draws = [tuple(one) for line in lines(rig.output / "outcomes.jsonl") for one in line["trained"]]
    assert len(set(draws)) == len(draws) == 4 * steps
    assert [line["rewards"]["agent/finished"] for line in rig.metrics()] == [1] * steps


async def test_episodes_wait_for_a_sandbox_which_gets_the_code_but_not_the_data(rig, pods):
    evaluation = {"datasets": [{"name": "test", "maxPrompts": 2}]}
    rig.set(output={"saveRollouts": True}, evaluation=evaluation)
    await pods.replica()
    trainer = pods.trainer()
    await trainer.says(Reason.NO_SANDBOXES, "none has called in")
    await until(lambda: agent_status(trainer) == {"running": 0, "waiting": 26, "sandboxes": 0})
    assert not pods.is_ready("a")
    pods.start("a")
    report = await trainer.succeeds()
    assert pods.is_ready("a")
    assert_each_prompt_once(rig, 4)
    assert report.progress.agent is None and report.progress.evaluation[0].prompts == 2
    for name in ("rollouts/step-000001.jsonl", "evaluation/step-000004-test.jsonl"):
        sample = lines(rig.output / name)[0]
        assert [one["role"] for one in sample["completion"]] == ["assistant", "user", "assistant"]
        assert sample["completion"][1]["content"] == "agent.py,client.py"
        assert (sample["outcome"], sample["rewards"]["agent/samples"]) == ("finished", 1)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_a_job_loses_a_sandbox_and_no_prompt(rig, pods, monkeypatch, ending):
    monkeypatch.setattr(sandboxes, "LOST_SECONDS", 600 if ending == signal.SIGTERM else 5)
    rig.set(agent={"args": {"pause": 0.5}})
    first, _ = pods.start("a"), pods.start("b")
    await pods.replica()
    trainer = pods.trainer()
    await until(lambda: agent_status(trainer).get("running") == 8)
    first.send_signal(ending)
    report = await trainer.succeeds()
    assert_each_prompt_once(rig, 4)
    warned = Reason.SANDBOX_LOST in [warning.reason for warning in report.warnings]
    assert warned == (ending != signal.SIGTERM)
    assert report.progress.throughput.bottleneck == "Sandboxes"


async def test_a_sandbox_outlives_its_trainer_and_a_replica(rig, pods):
    rig.set(agent={"args": {"pause": 0.2}}, checkpoint={"everySteps": 1})
    sandbox, replica, trainer = pods.start("a"), await pods.replica(), pods.trainer()
    await trainer.reaches(1)
    await trainer.kill()
    trainer = pods.trainer()
    await trainer.reaches(2)
    await replica.kill()
    await pods.replica()
    await trainer.succeeds()
    assert_each_prompt_once(rig, 4)
    assert sandbox.poll() is None


async def test_an_edit_of_the_concurrency_applies_at_once(rig, pods):
    pods.start("a")
    await pods.replica()
    rig.set(agent={"args": {"pause": 1000}})
    trainer = pods.trainer()
    await until(lambda: agent_status(trainer).get("running") == 4)
    await rig.edit(agent={"concurrency": 6})
    assert agent_status(trainer)["running"] == 6


async def test_a_sandbox_ends_when_the_trainer_has_other_files(rig, pods):
    sandbox, trainer = pods.start("a"), pods.trainer()
    await until(lambda: agent_status(trainer).get("sandboxes"))
    await trainer.kill()
    rig.output = rig.folder / "other-run"
    write(pods.code, {"agent.py": AGENT + "# edited"})
    pods.trainer()
    await until(lambda: sandbox.poll() is not None)
    assert sandbox.returncode == 0  # or it would count as a crash


async def test_an_agent_that_no_sandbox_can_load_fails_the_job(rig, pods):
    write(pods.code, {"agent.py": "import nowhere"})
    pods.start("a")
    await pods.replica()
    assert "No module named 'nowhere'" in await pods.trainer().fails(Reason.INVALID_AGENT)


async def test_the_sandboxes_token_opens_nothing_but_their_own_routes(rig, pods):
    trainer = pods.trainer()
    await until(lambda: agent_status(trainer))
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        assert (await client.get(f"{pods.url}/sandbox/v1/setup")).is_success
        assert (await client.get(f"{pods.url}/v1/models")).status_code == 401
        assert (await client.get(f"{pods.url}/v1/report")).status_code == 404
        assert (await client.get(f"{rig.url}/v1/report")).status_code == 401
        client.headers["Authorization"] = "Bearer other"
        for route in ("program", "setup", "code"):
            assert (await client.get(f"{pods.url}/sandbox/v1/{route}")).status_code == 401


async def test_parsing_outlasts_a_busy_replica_and_a_refusal_leaves_text(rig, pods):
    replica = await pods.replica()
    # Turns travel together, so a busy answer takes with it those that come next.
    replica.engine.parse_errors = [(503, "busy"), *[(500, "a parser's bug")] * 1000]
    pods.start("a")
    report = await pods.trainer().succeeds()
    (warning,) = (one for one in report.warnings if one.reason == Reason.PARSER_FAILED)
    assert "a parser's bug" in warning.message
    options = json.loads((replica.folder / "engine.yaml").read_text())
    assert options["tool-call-parser"] == "hermes"
