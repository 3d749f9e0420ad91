"""What ended an attempt of several pods, whatever the order in which they are seen to end."""

import itertools
import json
from dataclasses import replace
from datetime import timedelta

import pytest

from rljob.api.status import Status
from rljob_operator.builders import settings
from rljob_operator.changes import Create, changes, deletions
from rljob_operator.kube.warnings import WarningEvent
from rljob_operator.plan import decide
from rljob_operator.policies.exits import ExitKind
from rljob_operator.status.diagnosis import needs_events
from rljob_operator.view import PollResult
from tests.operator.views import (
    START,
    UNPLACED,
    at,
    condition,
    exited,
    make_job,
    make_view,
    observed,
    report,
    status_of,
)

LAST = report(state="Failed", notice={"reason": "WorkerLost", "message": "worker-0 is gone"})
LOST_A_WORKER = exited(75, LAST.model_dump_json())
LEFT = exited(75)
EVICTED = exited(143, conditions=[condition("DisruptionTarget")])
DELETED = {"metadata": {"deletionTimestamp": at(999), "deletionGracePeriodSeconds": 120}}
CUT_OFF = {"status": {"conditions": [condition("Ready", False), condition("ContainersReady")]}}
ANSWERS, SILENT = PollResult(report()), PollResult(report(), error="no answer", silent_since=START)


def group(leader, *workers, seconds=110, poll=ANSWERS, **spec):
    """Those of its pods that have ended did so at 100."""
    job = make_job(trainer={"replicas": len(workers) + 1}, **spec)
    return make_view(job, seconds, leader, workers=workers, poll=poll)


def deleted_by(view):
    return [each.name for each in deletions(view, decide(view))]


def without(view, *names):
    return replace(view, children=[child for child in view.children if child.name not in names])


@pytest.mark.parametrize(
    ("pods", "counts"),
    [
        ((LOST_A_WORKER, exited(1), LEFT), True),
        ((LOST_A_WORKER, exited(137, reason="OOMKilled"), exited(1)), True),
        ((LOST_A_WORKER, exited(143), LEFT), True),
        ((exited(1), LEFT, exited(0, phase="Succeeded")), True),
        ((LOST_A_WORKER, EVICTED, LEFT), False),
        ((exited(1), EVICTED, LEFT), False),
        ((exited(1), DELETED, LEFT), False),
        ((exited(1), CUT_OFF, LEFT), False),
        ((exited(1), exited(255, reason="Unknown"), LEFT), False),
        ((LOST_A_WORKER, EVICTED, exited(1)), False),
        ((LOST_A_WORKER, LEFT, LEFT), False),
        ((EVICTED, exited(1), LEFT), False),
    ],
    ids=[
        *("worker crashed", "two crashed", "liveness", "leader crashed", "worker preempted"),
        *("a rank failed first", "worker deleted", "node lost", "node rebooted"),
        *("one fell with another", "network cut", "leader preempted"),
    ],
)
def test_the_verdict_is_the_same_whichever_pods_are_seen_to_end_first(pods, counts):
    poll = ANSWERS if pods[0] is LOST_A_WORKER else SILENT
    for seen in itertools.product([False, True], repeat=3):
        known = [pod if shown else {} for pod, shown in zip(pods, seen, strict=True)]
        # Within the seconds that a kubelet takes to report.
        plan = decide(group(*known, seconds=104, poll=poll, backoffLimit=0))
        if all(seen):
            assert bool(plan.ending) == counts
        assert counts or not plan.ending, seen
        plan = decide(group(*known, seconds=104, poll=poll, config={"restartDelaySeconds": 0}))
        assert not plan.launch or plan.launch.restarts == counts, seen
    assert decide(group(*pods, seconds=120)).launch.restarts == counts


@pytest.mark.parametrize(("leader", "counts"), [(exited(1), True), (LOST_A_WORKER, False)])
def test_a_worker_that_gives_no_sign_is_waited_for_but_not_for_ever(leader, counts):
    view = group(leader, {}, seconds=189)
    assert not decide(view).launch and not deleted_by(view) and view.wake.isoformat() == at(190)
    assert status_of(view).message
    assert decide(group(leader, {}, seconds=190)).launch.restarts == counts
    assert decide(group(leader, UNPLACED)).launch.restarts == counts


def test_a_worker_that_falls_with_a_leader_on_a_lost_node_is_not_blamed():
    assert not decide(group({}, exited(1), poll=SILENT, backoffLimit=0)).ending
    assert decide(group(CUT_OFF, exited(1), backoffLimit=0)).exit.kind is ExitKind.DISRUPTED


@pytest.mark.parametrize(("worker", "counts"), [(exited(1, "boom"), True), (DELETED, False)])
def test_a_leader_that_outlives_a_worker_is_stopped_and_the_cause_is_kept(worker, counts):
    view = group({}, worker, {})
    assert deleted_by(view) == ["job-trainer-1"]
    stopping = without(group(DELETED, worker, {}), "job-trainer-1")
    assert not decide(stopping).launch and not deleted_by(stopping)
    gone = without(stopping, "trainer")
    assert decide(gone).launch.restarts == counts
    assert "Worker pod worker-0" in decide(gone).exit.notice.message


@pytest.mark.parametrize("ending", ["failedIndexes", "completedIndexes"])
def test_a_worker_that_vanished_unseen_is_known_from_its_job(ending):
    view = group({}, *[LEFT] * 4)
    view.worker_job.status = {ending: "0,2-3"}
    assert not decide(view).exit
    assert "Worker 3" in decide(without(view, "worker-3")).exit.notice.message


def test_a_workers_last_words_reach_the_status():
    view = group(LOST_A_WORKER, exited(1, "CUDA error: ECC"), LEFT, backoffLimit=0)
    assert "worker-0 crashed" in status_of(view).message and "ECC" in status_of(view).message
    status = status_of(group({}, exited(78, "no GPU")))
    assert status.phase == "Failed" and status.message.endswith("no GPU")


@pytest.mark.parametrize(("code", "culprit"), [(137, "The trainer"), (75, "Worker pod worker-0")])
def test_of_two_crashes_the_first_is_named_unless_it_points_to_the_other(code, culprit):
    view = group(exited(code), exited(1))
    view.leader.trainer_end.finished_at = START + timedelta(seconds=99)
    assert decide(view).exit.notice.message.startswith(f"{culprit} crashed")


def test_workers_may_leave_before_a_leader_that_finishes_but_not_long_before():
    assert not deleted_by(group({}, LEFT, seconds=189))
    assert deleted_by(group({}, LEFT, seconds=190)) == ["job-trainer-1"]
    done = group(exited(0, phase="Succeeded"), exited(1), DELETED)
    assert status_of(done).phase == "Succeeded" and deleted_by(done) == ["workers", "job-inference"]


def test_a_failed_job_keeps_the_log_of_its_worker_and_frees_the_others():
    gone = deleted_by(group({}, exited(1), {}, backoffLimit=0))
    assert gone == ["job-trainer-1", "worker-1", "job-inference"]


def test_the_workers_job_is_made_late_if_a_pass_broke_off_but_never_twice():
    def made(view):
        created = (each.body for each in changes(view, decide(view)) if isinstance(each, Create))
        return [body["metadata"]["name"] for body in created if body["kind"] == "Job"]

    starting = PollResult(report(state="Starting"))
    assert made(without(group({}, {}, poll=starting), "workers", "worker-0")) == ["job-worker-1"]
    deleted = without(group({}, {}), "workers", "worker-0")
    assert not made(deleted) and deleted_by(deleted) == ["job-trainer-1"]


def test_a_job_that_lacks_a_worker_says_so_and_lets_go():
    first = status_of(group({}, {}, UNPLACED, seconds=0))
    assert "worker-1 fits no node" in first.message and "trainer.replicas" in first.message
    assert not deleted_by(group({}, {}, UNPLACED, seconds=299, status=first))
    released = deleted_by(group({}, {}, UNPLACED, seconds=450, status=first))
    assert released == ["job-trainer-1", "workers", "job-inference"]


def test_a_crash_is_counted_even_if_its_wait_outlasts_the_placement_timeout():
    def after(seconds, status):
        config = {"placementTimeoutSeconds": 1, "restartDelaySeconds": 200}
        view = group({}, exited(1), seconds=seconds, status=status, config=config)
        return without(view, "job-trainer-1", "trainer")

    status = status_of(after(110, Status(attempt=1)))
    assert not deleted_by(after(299, status))
    assert decide(after(300, status)).launch.restarts == 1


def test_a_quota_that_refuses_some_of_the_workers_is_named():
    view = without(group({}, {}, {}), "worker-1")
    message = 'pods "job-worker-1-1-x" is forbidden: exceeded quota: gpus'
    view.warnings = {"workers": [WarningEvent(START, message, "FailedCreate")]}
    assert needs_events(view)
    assert "refuses the worker pods: exceeded quota" in status_of(view).message


def test_a_worker_that_cannot_pull_its_image_is_named():
    state = {"waiting": {"reason": "ErrImagePull", "message": "not found"}}
    container = {"name": "trainer", "image": "typo", "state": state}
    stuck = {"status": {"phase": "Pending", "conditions": [], "containerStatuses": [container]}}
    notice = {"reason": "WaitingForWorkers", "message": "0 of 1 workers have joined"}
    view = group({}, stuck, poll=PollResult(report(state="Starting", notice=notice)))
    assert "worker-0 cannot pull the image typo" in status_of(view).message


@pytest.mark.parametrize("refused", [False, True])
def test_a_trainer_is_told_the_layout_of_its_own_pods_even_while_an_edit_is_refused(refused):
    def told(view):
        plan = decide(view)
        (update,) = (c for c in changes(view, plan) if "/data" in getattr(c, "values", {}))
        spec = json.loads(update.values["/data"]["settings.json"])["spec"]
        return spec["trainer"], spec["training"]["steps"]

    view = group({}, {}, poll=PollResult(report(), refusal="no", refused_generation=refused))
    stored = settings.config_map(view.job, {}, {})
    view.children.append(observed(stored, "job-settings"))
    view.job = make_job(trainer={"gpus": 4}, training={"steps": 99})
    steps = 10 if refused else 99
    assert told(view) == ({"replicas": 2}, steps)
    assert told(without(view, "job-trainer-1", "trainer")) == ({"gpus": 4}, steps)
