import pickle
import socket
import subprocess
import sys
import threading

import pytest

from rljob.core.process import HEADER, LARGE_BYTES, Child, abort, serve
from rljob.learner.results import RankLost


class Target:
    def large(self):
        return [b"a" * LARGE_BYTES, bytearray(b"b" * LARGE_BYTES)]

    def give_up(self, later):
        error = RankLost("rank 1 of 2 was lost", 1)
        threading.Timer(0.05, abort, [error]).start() if later else abort(error)


@pytest.fixture
async def child(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    yield (child := await Child.start("tests.core.test_process"))
    await child.kill()


async def test_large_replies_arrive_whole_and_leave_the_line_in_step(child):
    for _ in range(2):
        assert await child.call("large") == Target().large()


@pytest.mark.parametrize("later", [False, True])
async def test_a_child_says_why_it_ends_whether_or_not_a_call_is_running(child, later):
    with pytest.raises(RankLost, match="rank 1 of 2 was lost"):
        await child.call("give_up", later)
        await child.ended()
    with pytest.raises(RankLost):
        await child.call("large")


@pytest.mark.parametrize("sent", [3, HEADER.size + 3, None])
def test_a_child_ends_quietly_whenever_its_parent_goes(request, sent):
    call = pickle.dumps(("large", ()))
    ours, theirs = socket.socketpair()
    with ours:
        ours.sendall((HEADER.pack(len(call)) + call)[:sent])
    with theirs:
        command = [sys.executable, "-m", "tests.core.test_process", str(theirs.fileno())]
        options = {"pass_fds": [theirs.fileno()], "cwd": request.config.rootpath}
        done = subprocess.run(command, capture_output=True, **options)
    assert (done.returncode, done.stderr) == (0, b"")


if __name__ == "__main__":
    serve(Target())
