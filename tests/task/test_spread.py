"""Rewards and environments in a worker's pod, here a process with another `POD` variable."""

import asyncio
import os

import pytest

from rljob.api.errors import JobError
from rljob.core.concurrency import cancel
from tests.ray.pods import Pods
from tests.task.helpers import Says, is_running, rewards, until
from tests.task.test_code import wheel

pytestmark = pytest.mark.slow

CODE = """
    import os, pathlib, subprocess, time
    from rljob.task.environment import Environment, Step

    AWAY = "POD" in os.environ

    def act(text):
        if text == "files":
            import quizcore
            return quizcore.N + len(pathlib.Path("lib/big.bin").read_bytes()) * AWAY
        if AWAY and text == "crash":
            os._exit(3)
        if AWAY and text == "hang":
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(os.environ["MARKS"], f"pid-{child.pid}").touch()
            time.sleep(600)
        if text == "crash":
            time.sleep(0.1)
        if text == "token":
            return float(any("TOKEN" in name and "RLJOB" in name for name in os.environ))
        return float(AWAY)

    def reward(completions, **kwargs):
        return [act(text) for text in completions]

    class Game(Environment):
        def step(self, text):
            return Step(reward=act(text), done=True)

        def close(self):
            pathlib.Path(os.environ["MARKS"], f"closed-{AWAY}").touch()
"""


@pytest.fixture
async def pods(tmp_path, monkeypatch):
    monkeypatch.setenv("MARKS", str(tmp_path))
    pods = Pods(tmp_path)
    pods.lead()
    await pods.worker()
    yield pods
    await pods.close()


@pytest.fixture
def spread(pods, start):
    async def spread(files=None, **fields):
        return await start({"m.py": CODE} | (files or {}), spread=pods.leader.spread, **fields)

    return spread


def once(task, text):
    return task.play(task.training[0].sampled(1), 0, Says(text))


async def twice(task, text):
    """Two at once, so that each pod takes one. The worker's comes last."""
    groups = await asyncio.gather(*(once(task, text) for _ in range(2)))
    episodes = [group.episodes[0] for group in groups]
    return sorted(episodes, key=lambda one: (one.reward is None, one.reward))


async def first_error(task, text, at_once):
    """Keep asking, until a new process has started in the worker and failed."""
    async with asyncio.timeout(120):
        while True:
            calls = [asyncio.create_task(once(task, text)) for _ in range(at_once)]
            for call in asyncio.as_completed(calls):
                if error := (await call).episodes[0].error:
                    await cancel(calls)
                    return error


async def hung_programs_end(folder):
    (mark,) = folder.glob("pid-*")
    await until(lambda: not is_running(int(mark.name.removeprefix("pid-"))))


async def test_a_reward_has_the_same_files_and_faults_in_a_worker(spread, tmp_path, monkeypatch):
    wheel(tmp_path, "quizcore", "N = 7", requires="numpy")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    (tmp_path / "job/lib").mkdir(parents=True)
    for name in ("loop", "another"):
        (tmp_path / "job/lib" / name).symlink_to("..")
    reward = {"function": "m:reward", "concurrency": 2, "timeoutSeconds": 3}
    task = await spread(
        {"lib/big.bin": bytes(5 << 20)},  # too big to be recorded with the run
        code={"requirements": ["quizcore"]},
        rewards=[reward | {"name": "r", "spread": True}],
    )
    assert [one.reward for one in await twice(task, "files")] == [7, 7 + (5 << 20)]
    assert [one.reward for one in await twice(task, "token")] == [0, 0]

    here, away = await twice(task, "hang")
    assert (here.reward, away.error) == (0, "reward r: no answer within 3 s")
    await hung_programs_end(tmp_path)

    assert await first_error(task, "crash", 600) == "reward r: its process died (exit code 3)"


async def test_an_environment_has_the_same_faults_in_a_worker(spread, tmp_path):
    environment = {"factory": "m:Game", "processes": 2, "timeoutSeconds": 3, "spread": True}
    task = await spread(environment=environment)
    assert [one.reward for one in await twice(task, "where")] == [0, 1]
    await until((tmp_path / "closed-True").exists)

    here, away = await twice(task, "hang")
    assert here.reward == 0
    assert "step used up environment.timeoutSeconds (3)" in away.error
    await hung_programs_end(tmp_path)

    assert "its process died during step" in await first_error(task, "crash", 2)


async def test_only_what_asks_to_be_spread_is(spread):
    away = {"name": "away", "function": "m:reward", "spread": True}
    task = await spread(rewards=[away, {"name": "here", "function": "m:reward", "weight": 10}])
    assert [one.reward for one in await twice(task, "where")] == [0, 1]


async def test_code_that_cannot_load_in_a_worker_is_refused_at_the_start(spread):
    picky = "import os\nassert 'POD' not in os.environ, 'no such volume'\nfrom m import reward"
    with pytest.raises(JobError, match=r"cannot import picky.*no such volume"):
        await spread(
            {"picky.py": picky}, rewards=[{"name": "r", "function": "picky:reward", "spread": True}]
        )


async def test_with_one_pod_there_is_nowhere_to_spread_to(start):
    task = await start(
        {"m.py": CODE}, rewards=[{"name": "r", "function": "m:reward", "spread": True}]
    )
    assert rewards(await task.rollout(0, Says("a", "b"))) == [0, 0]
