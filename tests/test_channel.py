import threading

import pytest

from rljob.channel import LARGE_BYTES, Child, abort, serve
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
    yield (child := await Child.start("tests.test_channel"))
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


if __name__ == "__main__":
    serve(Target())
