import contextlib
import shutil
from types import SimpleNamespace

import pytest
from openai import AsyncOpenAI

from rljob.core import serving
from rljob.core.notices import Notices
from rljob.local.process import loopback, url
from rljob.task.agents import gateway
from rljob.task.agents.calls import Calls
from rljob.task.agents.episode import AgentEpisode
from rljob.task.episodes import Sampling
from rljob.task.images.client import ImagePool
from tests.task.agents.helpers import CLIENT, template
from tests.task.helpers import LocalText, make_spec


@pytest.fixture(scope="session")
def with_tools(tokenizer_folder, tmp_path_factory):
    """The byte tokenizer with Qwen3's template, which shows tools and drops old reasoning."""
    folder = shutil.copytree(tokenizer_folder, tmp_path_factory.mktemp("tools") / "model")
    (folder / "chat_template.jinja").write_text(template("qwen3"))
    spec = make_spec(folder, model={"maxLength": 8192})
    return folder, LocalText(spec.model, None, ImagePool(spec.model, None, None, "it is blind"))


@pytest.fixture
async def episode_with(with_tools):
    """Opens episodes at a real gateway, each with OpenAI's client. No agent is started."""
    (folder, text), episodes, sock = with_tools, {}, loopback()
    address = url(sock)

    def episode_with(policy, **agent):
        spec, notices = make_spec(folder, agent={"function": "a:b"} | agent), Notices()
        sampling = Sampling(spec.dataset, spec.rollout, 2, 0.7)
        episode = AgentEpisode(spec.agent, Calls(0, sampling, policy, text, notices))
        episodes[episode.key] = episode
        client = AsyncOpenAI(base_url=f"{address}/v1", api_key=episode.key, max_retries=0)
        stack.push_async_callback(episode.close)
        stack.push_async_callback(client.close)
        return SimpleNamespace(episode=episode, tree=episode.tree, client=client, notices=notices)

    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(serving.serve(gateway.build(episodes), sock))
        yield episode_with


@pytest.fixture
def start_agent(start):
    """Starts a task whose agent is `solve` in this source, which can `from client import ask`."""

    async def start_agent(source, files=None, agent=None, **fields):
        agent = agent or {}
        agent = agent if "command" in agent else {"function": "agent:solve"} | agent
        files = {"agent.py": source, "client.py": CLIENT} | (files or {})
        return await start(files, agent=agent, **fields)

    return start_agent
