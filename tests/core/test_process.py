"""Calls into a child process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from rljob.api.errors import JobError
from rljob.core.errors import Crash, SkipRow
from rljob.core.processes.process import Process
from rljob.core.processes.rpc import HEADER, Constructor, ProcessLost, encode
from rljob.learner.distributed.group import RankLost
from tests.fakes.target import Target


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)


@pytest.fixture
async def child():
    yield (child := await Process.start(Target, "hello"))
    await child.close()


async def test_arguments_and_large_replies_arrive_whole_and_in_step(child):
    for size in (1 << 23, 3):
        assert await child.call(Target.repeat, times=size) == "hello" * size


@pytest.mark.parametrize(
    "error", [JobError("InvalidModel", "no"), SkipRow("Unscored", "no"), RankLost("no")]
)
async def test_a_classified_error_arrives_as_itself(child, error):
    with pytest.raises(type(error), match=r"^no$") as raised:
        await child.call(Target.fail, error)
    assert raised.value.reason == error.reason


async def test_any_other_error_is_a_crash_with_its_traceback_and_the_child_goes_on(child):
    with pytest.raises(Crash) as raised:
        await child.call(Target.fail, KeyError(7))
    assert str(raised.value) == "KeyError: 7" and "in fail" in raised.value.__notes__[0]
    assert await child.call(Target.repeat, 1) == "hello"


async def test_an_object_that_cannot_be_made_leaves_no_process():
    with pytest.raises(JobError) as raised:
        await Process.start(Target, None)
    with pytest.raises(ProcessLookupError):
        os.kill(int(raised.value.message), 0)


@pytest.mark.parametrize("killed", [False, True])
async def test_a_death_says_whether_it_came_from_outside(child, killed):
    with pytest.raises(ProcessLost, match="SIGKILL" if killed else "SIGUSR1") as raised:
        await child.call(Target.die, signal.SIGKILL if killed else signal.SIGUSR1)
    assert raised.value.killed == killed


async def test_a_child_outlives_sigterm_but_its_forks_do_not(child):
    await child.call(Target.die, signal.SIGTERM)
    assert await child.call(Target.terminate_fork) == -signal.SIGTERM


@pytest.mark.parametrize("later", [False, True])
async def test_a_child_says_why_it_ends_whether_or_not_a_call_is_running(child, later):
    with pytest.raises(RankLost, match="rank 1 of 2 was lost"):
        await child.call(Target.give_up, RankLost("rank 1 of 2 was lost"), later)
        await asyncio.wait_for(child.lost(), 60)
    with pytest.raises(RankLost):
        await child.call(Target.repeat, 1)


@pytest.mark.parametrize("sent", [3, HEADER.size + 3, None])
@pytest.mark.parametrize("name", ["rljob.learner", "rljob.task.rewards"])
def test_a_child_ends_quietly_whenever_its_parent_goes(sent, name, tmp_path):
    call = encode(Constructor.construct, Target, ["hello"], {})
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall((HEADER.pack(len(call)) + call)[:sent])
    with theirs, (tmp_path / "shared").open("wb") as shared:
        descriptors = [theirs.fileno(), shared.fileno()]
        command = [sys.executable, "-m", "rljob.core.processes.child", *map(str, descriptors), name]
        done = subprocess.run(command, capture_output=True, pass_fds=descriptors)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.slow
def test_mypy_checks_a_call_across_the_boundary(tmp_path):
    program = """
        from rljob.core.processes.process import Process

        class Adder:
            def __init__(self, start: int) -> None: ...
            def add(self, number: int) -> int: return number

        class Other:
            def add(self, number: int) -> int: return number

        async def use() -> None:
            adder = await Process.start(Adder, 1)
            right: int = await adder.call(Adder.add, 2)
            await Process.start(Adder, "1")  # wrong
            await adder.call(Adder.add, "2")  # wrong
            await adder.call(Other.add, 2)  # wrong
            text: str = await adder.call(Adder.add, 2)  # wrong
    """
    (tmp_path / "use.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "use.py"]
    said = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    wrong = [n for n, line in enumerate(program.split("\n"), 1) if line.endswith("# wrong")]
    assert [int(line.split(":")[1]) for line in said.splitlines() if ": error" in line] == wrong
