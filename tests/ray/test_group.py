"""How the leader and its workers meet and part."""

import signal

import pytest

from rljob.api.errors import JobError
from rljob.learner.distributed.group import RankLost
from rljob.ray import leader, link
from rljob.ray.leader import Leader, PodLost
from rljob.ray.node import Node, NodeConfig
from tests.ray.pods import ATTEMPT, TOKEN, Pods, says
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
    assert await old.wait() == 75
    await says(next_one, "earlier attempt")
    await says(stranger, "refuses this pod's token")
    await until(lambda: "1 of 2 have joined" in pods.waiting)

    pods.outcome.set_result(True)
    assert await leading is True
    assert await early.wait() == 75
    stranger.terminate()
    assert await stranger.wait() == 143
    assert next_one.returncode is None


@pytest.mark.parametrize(
    ("leader_too", "code", "notice"),
    [(False, 75, ("WorkerLost", "worker second was told to stop")), (True, 143, None)],
)
async def test_every_step_is_saved_when_a_worker_is_told_to_stop(
    pods, rig, caplog, tmp_path, leader_too, code, notice
):
    def lead(attempt):
        parts = attempt.notices, attempt.supervisor
        return Leader(attempt.settings.spec.trainer, 1, *parts, pods.host, TOKEN, tmp_path)

    rig.set(trainer={"replicas": 2}, training={"steps": 10**6}, checkpoint={"everySteps": 10**6})
    await rig.replica()
    trainer = rig.trainer(leader=lead)
    await trainer.says("WaitingForWorkers", "0 of 1 have joined")
    await trainer.reaches(2)  # the fake learner needs no worker
    trainer.child.awake.clear()
    worker = await pods.worker(attempt=1)
    await until(lambda: not trainer.attempt.notices.holdups)

    caplog.set_level("INFO", "rljob.ray")
    worker.terminate()
    await says(worker, "staying until the leader has saved")
    await until(lambda: "worker second was told to stop" in caplog.text)
    if leader_too:
        trainer.stop.set()
    trainer.child.awake.set()
    ended, report = await trainer.ends()
    assert (ended, report.state) == (code, "Stopped")
    assert (report.notice and (report.notice.reason, report.notice.message)) == notice
    assert report.progress.checkpoint.step == len(trainer.learner.steps) > 2
    await says(worker, "the leader has ended")  # so it stayed until then
    assert await worker.wait() == 143


async def test_a_dead_worker_is_blamed_for_what_broke_with_it(pods):
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    pods.outcome.set_exception(RankLost("rank 1 of 2 was lost"))
    await until(lambda: pods.over)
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
    assert await worker.wait() == 75


async def test_a_silent_worker_is_given_up_and_ends_when_it_wakes(pods, monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 1)
    leading, worker = pods.lead(), await pods.worker()
    await pods.gathered()
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(PodLost, match="worker second has stopped answering"):
        await leading
    worker.send_signal(signal.SIGCONT)
    assert await worker.wait() == 75


def test_an_image_without_bash_is_refused(tmp_path, monkeypatch):
    for name in ("PATH", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(JobError, match="bash, which the trainer's image does not have"):
        Node(NodeConfig("127.0.0.2", tmp_path, 1, TOKEN))
