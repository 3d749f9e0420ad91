"""Agents as their frameworks' docs write them, trained through one real vLLM."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

from rljob.api.engine import ENGINE_CONFIG
from rljob.api.spec import Spec
from rljob.core.notices import Notices
from rljob.core.types import Transition
from rljob.learner.learner import TorchLearner
from rljob.models import hub, parsers
from rljob.replicas import derender
from rljob.sidecar.engine import DERENDER
from rljob.task.agents.apis.base import Call
from rljob.task.agents.calls import Calls
from rljob.task.episodes import Sampling
from rljob.task.images.client import ImagePool
from rljob.task.task import Task
from rljob.task.text.messages import calls
from tests.engines import real_engine, require_vllm
from tests.rig import CHAT_TOKEN, merge
from tests.runs.agents.code.tool_loop import DOUBLE
from tests.runs.agents.helpers import assert_trained, job_settings, write_code
from tests.runs.agents.policy import tool_caller
from tests.task.helpers import LocalText

pytestmark = pytest.mark.vllm
ROOT = Path(__file__).parents[3]
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": DOUBLE | {"strict": True}}
KEPT = ["role", "content", "tool_calls"]
AGENTS = {
    "openai": {"function": "tool_loop:solve"},
    "openai without reasoning": {"function": "tool_loop:solve", "args": {"keep": KEPT}},
    "agents sdk": {"function": "with_agents_sdk:solve"},
    "agents sdk streamed": {"function": "with_agents_sdk:solve_streamed"},
    "langgraph": {"function": "with_langgraph:solve"},
    "command": {"command": ["python", "tool_loop.py"]},
}
HARNESS_NEEDS = ("openai", "mcp", "httpx", "httpx2", "tenacity", "certifi")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    require_vllm()
    return job_settings(tool_caller(tmp_path_factory.mktemp("model"), "qwen3"))


@pytest.fixture(scope="module")
def server(settings):
    spec = Spec.model_validate(merge(settings, {"agent": AGENTS["openai"]}))
    config, template = hub.read_config(spec.model, None), hub.chat_template(spec.model, None)
    with real_engine(spec, parsers.engine_options(spec, config, template)) as engine:
        yield engine.wait()


def config_in(folder):
    return json.loads((folder / ENGINE_CONFIG).read_text())


@pytest.fixture
def train(rig, settings, server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.delenv("LANGCHAIN_TRACING_V2", raising=False)

    async def train(**changes):
        rig.set(**merge(settings, changes))
        replica, code = await rig.replica(server), write_code(rig.folder / "code")
        trainer = rig.trainer(learner=TorchLearner(), start_task=Task.start, code=code)
        assert not (await trainer.succeeds()).warnings
        assert_trained(rig.output, rig.settings["training"]["steps"])
        assert config_in(replica.folder).items() >= config_in(server.folder).items()

    return train


@pytest.mark.parametrize("name", AGENTS)
async def test_an_agent_runs_its_tool_and_is_trained_on(train, name):
    await train(agent=AGENTS[name])


async def test_the_chat_service_of_a_job_without_an_agent_calls_tools(rig, settings, server):
    rig.set(**settings | {"rewards": rig.settings["rewards"], "training": {"steps": 1}})
    replica = await rig.replica(server)
    await rig.trainer(learner=TorchLearner()).succeeds()
    asked = config_in(replica.folder) | {"reasoning-parser": "qwen3"}  # which only agents get
    assert asked.items() >= config_in(server.folder).items()

    request = {"messages": HI, "tools": [TOOL], "temperature": 0}
    async with openai.AsyncOpenAI(base_url=f"{replica.chat_url}/v1", api_key=CHAT_TOKEN) as api:
        whole = await api.chat.completions.create(model="policy", **request)
        async with api.chat.completions.stream(model="policy", **request) as events:
            streamed = await events.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "double")
        assert json.loads(call.function.arguments)["n"] in range(10)


CALL = '<tool_call>\n{"name": "double", "arguments": {"n": 2}}\n</tool_call>'
THINKS, END = "<think>Hm</think>", "<|im_end|>"
TURNS = {
    "plain": (f"Yes{END}", {}, (None, "Yes", 0)),
    "silent": (END, {}, (None, "", 0)),
    "two calls": (f"{THINKS}So{CALL}\n{CALL}{END}", {}, ("Hm", "So", 2)),
    "a call without thought": (f"{CALL}{END}", {}, (None, "", 1)),
    "no tools": (f"{THINKS}{CALL}{END}", {"may_call_tools": False}, ("Hm", CALL, 0)),
    "bad JSON": (
        f"{THINKS}<tool_call>{{</tool_call>{END}",
        {},
        ("Hm", "<tool_call>{</tool_call>", 0),
    ),
    "cut off in thought": ("<think>Hm", {}, ("Hm", "", 0)),
    "cut off in a call": (THINKS + CALL[:30], {}, ("Hm", CALL[:30], 0)),
    "stop string": (f"{THINKS}Yes. Next", {"stop": (" Next",)}, ("Hm", "Yes.", 0)),
    "thinking off": (f"Yes{END}", {}, (None, "Yes", 0)),
}
"""A turn's text, what it was asked with, and its reasoning, content and number of calls."""


@pytest.mark.parametrize("name", TURNS)
async def test_vllm_parses_what_an_untrained_model_may_say(settings, server, name):
    said, asked, expected = TURNS[name]
    arguments = {"enable_thinking": False} if name == "thinking off" else {}
    changes = {"agent": AGENTS["openai"], "model": {"chatTemplateArgs": arguments}}
    spec = Spec.model_validate(merge(settings, changes))
    text = LocalText(spec.model, None, ImagePool(spec.model, None, None, "it is blind"))

    class Saying:
        async def generate(self, request):
            tokens, finish = (await text.render(said)).tokens, "length" if "cut" in name else "stop"
            return [Transition(request.prompt, tokens, np.zeros(len(tokens)), 0, finish)]

        async def parse(self, turn, tools, stop):
            body = derender.request(turn, tools, stop, arguments)
            response = server.client.post(DERENDER, json=body)
            return derender.message(response.raise_for_status().json())

    gateway = Calls(0, Sampling(spec.dataset, spec.rollout, 1, 1), Saying(), text, Notices())
    (choice,) = (await gateway.sample(Call(HI, [TOOL], **asked))).answer.choices
    message = choice.message
    assert (message.get("reasoning_content"), message["content"], len(calls(message))) == expected


@pytest.fixture
def pinned_verifiers(tmp_path, monkeypatch):
    """Pin what pip gives the agent. verifiers' harness has uv install more, which pip fetches."""
    pins = {}
    for file in (ROOT / "constraints.txt", Path(__file__).with_name("constraints.txt")):
        pins |= {line.partition("==")[0]: line for line in file.read_text().splitlines()}
    (constraints := tmp_path / "constraints.txt").write_text("\n".join(pins.values()))
    variables = {
        "PIP_CONSTRAINT": constraints,
        "PIP_BUILD_CONSTRAINT": constraints,
        "UV_CACHE_DIR": tmp_path / "uv",
        "UV_DEFAULT_INDEX": tmp_path.as_uri(),
        "UV_FIND_LINKS": tmp_path / "wheels",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    download = [sys.executable, "-m", "pip", "download", "-q", "-c", constraints, *HARNESS_NEEDS]
    subprocess.run([*download, "-d", tmp_path / "wheels"], check=True)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.soak
async def test_a_verifiers_task_set_is_trained_on_with_packages_of_its_own(train, pinned_verifiers):
    player = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    agent = {
        "function": "with_verifiers:solve",
        "args": {"env": {"taskset": {"id": "doubling"}, "agent": player}},
        "requirements": ["verifiers", "uv", "./doubling"],
    }
    await train(agent=agent, training={"steps": 1})
