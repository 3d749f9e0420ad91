"""The user's code meets the signals, child processes and module names that it would at home."""

import asyncio
import re
import sys
from importlib import resources

import psutil
import pytest

from rljob.core.errors import JobError
from rljob.task.rewards.scores import numbers, to_score
from tests.task.helpers import Says, is_running, rewards, until

pytestmark = pytest.mark.slow

HABITS = """
    import _thread, argparse, multiprocessing, os, signal, subprocess, sys, threading, time

    argparse.ArgumentParser().parse_known_args()

    def terminated(method):
        child = multiprocessing.get_context(method).Process(target=time.sleep, args=[5])
        child.start()
        child.terminate()
        child.join()
        return child.exitcode == -signal.SIGTERM

    def fork():
        return terminated("fork")

    def spawn():
        return terminated("spawn")

    def interrupt_main():
        threading.Timer(0.05, _thread.interrupt_main).start()
        try:
            for _ in range(500):
                time.sleep(0.01)
        except KeyboardInterrupt:
            return True

    def handlers():
        found = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return found == (signal.default_int_handler, signal.SIG_DFL) and not blocked

    def fork_raises():
        if not (pid := os.fork()):
            raise ValueError("the model's code is wrong")
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1

    def arguments():
        return not sys.argv[1:]

    def score(completions, **_):
        return [float(bool(globals()[name]())) for name in completions]
"""

LEAVES_CHILDREN = """
    import os, subprocess, time

    def score(completions, **_):
        quiet = {"env": {}, "start_new_session": True}
        subprocess.Popen(["/bin/sleep", "600"])
        subprocess.Popen(["/bin/sleep", "600"], **quiet)
        subprocess.run(["/bin/sh", "-c", "/bin/sleep 600 &"], **quiet)
        return [float(os.getpid())] * len(completions)
"""

PARENT = """
import asyncio, sys
from pathlib import Path
from rljob.api.task import Reward
from rljob.core.processes.process import Process
from rljob.core.workspace import Workspace
from rljob.task.rewards.worker import RewardContext, RewardWorker

async def main():
    reward, here = Reward(name="r", function="mine:score"), Path(sys.argv[1])
    await Process.start(RewardWorker, reward, RewardContext(1, 1, False), Workspace(here, here))
    print("started", flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


def reward(function):
    return [{"name": "r", "function": function, "concurrency": 1}]


async def test_signals_and_child_processes_work_as_in_plain_python(start):
    task = await start({"mine.py": HABITS}, rewards=reward("mine:score"))
    habits = "fork", "spawn", "interrupt_main", "handlers", "arguments", "fork_raises", "fork"
    found = [(name, rewards(await task.rollout(0, Says(name, name)))) for name in habits]
    assert found == [(name, [1, 1]) for name in habits]


@pytest.fixture
def sleepers():
    """Finds the `sleep` programs that run in a folder, and kills any that are left."""
    found = []

    def find(folder):
        for one in psutil.process_iter(["name", "cwd"]):
            if one.info["name"] == "sleep" and (one.info["cwd"] or "").startswith(str(folder)):
                found.append(one)
        return found

    yield find
    for one in found:
        if one.is_running():
            one.kill()


@pytest.mark.parametrize("crashes", [False, True])
async def test_all_that_a_reward_has_started_ends_with_it(start, sleepers, tmp_path, crashes):
    task = await start({"mine.py": LEAVES_CHILDREN}, rewards=reward("mine:score"))
    pid, _ = rewards(await task.rollout(0, Says("a", "b")))
    await until(lambda: len({one.pid for one in sleepers(tmp_path)}) == 3)
    if crashes:
        psutil.Process(int(pid)).kill()
    else:
        await task.close()
    async with asyncio.timeout(30):
        await until(lambda: not any(is_running(one.pid) for one in sleepers(tmp_path)))


async def test_all_that_a_reward_has_started_ends_with_a_killed_trainer(sleepers, tmp_path):
    code = "import subprocess\nsubprocess.Popen(['sleep', '600'])\ndef score(completions): ...\n"
    (tmp_path / "mine.py").write_text(code)
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PARENT, tmp_path, stdout=asyncio.subprocess.PIPE
    )
    assert await parent.stdout.readline() == b"started\n"
    (sleeper,) = sleepers(tmp_path)
    parent.kill()
    async with asyncio.timeout(30):
        await until(lambda: not is_running(sleeper.pid))
    await parent.wait()


SCORE = "def score(completions, **_):\n    return [1.0] * len(completions)\n"


@pytest.mark.parametrize(
    ("files", "function", "said"),
    [
        ({"math.py": SCORE}, "math:score", r"math\.py cannot be imported.*`math`\. Rename"),
        ({"json.py": "def loads(completions): ..."}, "json:loads", r"json\.py cannot be imported"),
        ({"code/mine.py": SCORE}, "code.mine:score", r"code/mine\.py cannot .*`code`\. Rename"),
        (
            {"mine.py": "from types import score", "types.py": SCORE},
            "mine:score",
            r"mine\.py, line 1\); types\.py cannot be imported",
        ),
        (
            {"mine.py": "import signal\nscore = signal.score", "signal.py": SCORE},
            "mine:score",
            r"signal\.py cannot be imported",
        ),
        ({"mine.py": SCORE}, "mine.py:score", "Name the module, not its file: mine:score$"),
        ({}, "builtins:max", "builtins:max takes neither `completions`"),
    ],
)
async def test_an_odd_name_gets_a_clear_word(start, files, function, said):
    with pytest.raises(JobError, match=said):
        await start(files, rewards=reward(function))


async def test_a_name_that_python_has_not_taken_yet_is_the_users(start):
    files = {"colorsys.py": SCORE, "folder/mine.py": SCORE}
    both = [*reward("colorsys:score"), {"name": "s", "function": "folder.mine:score"}]
    assert rewards(await (await start(files, rewards=both)).rollout(0, Says("a", "b"))) == [2, 2]


@pytest.mark.parametrize("value", [-sys.float_info.max, 1e200, 10**39, {"score": 1e39}])
def test_a_number_too_large_to_train_on_leaves_its_sample_unscored(value):
    score = to_score(value)
    assert score.value is None and "between -1e+30 and 1e+30" in score.error


def test_odd_results_keep_what_can_be_kept():
    assert to_score(-sys.maxsize).value == float(-sys.maxsize)
    assert "has no `score`" in to_score({"reward": 1}).error
    assert numbers({"huge": sys.float_info.max, "\ud800": 1}) == {"?": 1}


async def test_the_init_projects_advice_holds_for_each_form_of_prompt(start):
    code = (resources.files("rljob.cli") / "project/digits/rewards.py").read_text()
    advice = " ".join(code.split())
    assert "With `format: Chat`, a completion is a list" not in advice
    text = re.search(r"lists of messages, .* its text is `(.*?)`", advice)[1]
    for prompt, written in [
        ("Hi", code),
        ([{"role": "user", "content": "Hi"}], code.replace("completion.strip", f"{text}.strip")),
    ]:
        files = {"rewards.py": written, "data.jsonl": [{"prompt": prompt, "answer": "4"}]}
        task = await start(files, rewards=reward("rewards:correct"), dataset={"format": "Chat"})
        assert rewards(await task.rollout(0, Says("4", "5"))) == [1, 0]
