"""How the leader and its workers meet and part."""

import asyncio
import signal

import pytest

from rljob.api.errors import JobError
from rljob.learner.results import RankLost
from rljob.ray import leader, link
from rljob.ray.leader import PodLeft, PodLost
from tests.ray.pods import ATTEMPT, Pods, says
from tests.rig import until

pytestmark = pytest.mark.slow


@pytest.fixture
async def pods(tmp_path):
    yield (pods := Pods(tmp_path))
    await pods.close()


async def test_only_workers_of_this_job_and_attempt_join_and_they_end_with_the_leader(pods):
    early = await pods.worker("early")
    await says(early, "cannot be reached")
    leading = pods.lead(replicas=3)
    old, next_one, stranger = [
        await pods.worker(**how)
        for how in ({"attempt": ATTEMPT - 1}, {"attempt": ATTEMPT + 1}, {"token": "another"})
    ]
    assert await old.wait() == 0
    await says(next_one, "earlier attempt")
    await says(stranger, "refuses this pod's token")
    await until(lambda: "1 of 2 have joined" in pods.waiting)

    pods.outcome.set_result(True)
    assert await leading is True
    assert await early.wait() == 0
    stranger.terminate()
    assert await stranger.wait() == 143
    assert next_one.returncode is None


@pytest.mark.parametrize("leader_too", [False, True])
async def test_a_worker_that_is_told_to_stop_stays_while_the_leader_saves(pods, leader_too):
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    worker.terminate()
    await until(pods.halted.is_set)
    if leader_too:
        pods.stop.set()
    await asyncio.sleep(0.3)
    assert worker.returncode is None
    pods.outcome.set_result(False)
    if leader_too:
        assert await leading is False
    else:
        with pytest.raises(PodLeft, match="worker second was told to stop"):
            await leading
    assert await worker.wait() == 143


async def test_a_dead_worker_is_blamed_for_what_broke_with_it(pods):
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    pods.outcome.set_exception(RankLost("rank 1 of 2 was lost"))
    await asyncio.sleep(0.1)
    worker.kill()
    with pytest.raises(PodLost, match="worker second has ended"):
        await leading


async def test_a_live_worker_is_not_blamed(pods, monkeypatch):
    monkeypatch.setattr(leader, "BLAME_SECONDS", 0.2)
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    pods.outcome.set_exception(JobError("InvalidModel", "no such model"))
    with pytest.raises(JobError):
        await leading
    assert await worker.wait() == 0


async def test_a_silent_worker_is_given_up_and_ends_when_it_wakes(pods, monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 1)
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(PodLost, match="worker second has stopped answering"):
        await leading
    worker.send_signal(signal.SIGCONT)
    assert await worker.wait() == 0
