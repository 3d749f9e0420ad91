"""Decisions that turn on the clock, or on states that are hard to stage in a cluster."""

from dataclasses import replace
from datetime import timedelta

import pytest

from rljob.api.status import Status
from rljob_operator.changes import changes, deletions
from rljob_operator.kube.warnings import WarningEvent
from rljob_operator.objects import DISRUPTIONS, REVISION
from rljob_operator.plan import decide
from rljob_operator.view import PollResult
from tests.operator.views import (
    START,
    UNPLACED,
    at,
    condition,
    exited,
    make_job,
    make_view,
    report,
    status_of,
)


@pytest.mark.parametrize(
    ("pod", "counts"),
    [
        (exited(1), True),
        (exited(143), True),
        (exited(137, reason="OOMKilled"), True),
        (exited(1, phase="Running"), True),
        (exited(1, name="setup"), True),
        (exited(137) | {"status": exited(137)["status"] | {"reason": "Evicted"}}, True),
        (exited(143, conditions=[condition("DisruptionTarget")]), False),
        (exited(137) | {"metadata": {"deletionTimestamp": at(999)}}, False),
        (exited(255, reason="Unknown"), False),
        (exited(0, containerStatuses=None), False),
    ],
    ids=[
        *("error", "liveness", "out of memory", "beside a proxy", "init container", "own limit"),
        *("preempted", "deleted", "node rebooted", "refused by the kubelet"),
    ],
)
def test_which_ends_count_against_the_limit(pod, counts):
    assert decide(make_view(make_job(), 500, pod)).launch.restarts == counts
    assert bool(decide(make_view(make_job(backoffLimit=0), 500, pod)).ending) == counts


def test_the_wait_after_a_crash_doubles_and_shows_the_crash():
    view = make_view(make_job(), 101, exited(1, "boom"), restarts=2)
    status = status_of(view)
    assert (status.attempt, status.phase) == (1, "Starting") and status.message.endswith("boom")
    assert view.wake == START + timedelta(seconds=120)
    assert decide(make_view(make_job(), 120, exited(1), restarts=2)).launch.attempt == 2


def test_no_trainer_starts_while_another_may_still_write():
    leaving = {"metadata": {"deletionTimestamp": at(120), "deletionGracePeriodSeconds": 120}}
    for seconds, forced in (100, []), (130, ["trainer"]):
        view = make_view(make_job(), seconds, leaving)
        plan = decide(view)
        assert not plan.launch
        assert [each.name for each in deletions(view, plan) if each.deleting] == forced


def test_a_later_attempt_never_makes_an_empty_claim():
    view = make_view(make_job(storage={"url": None}), 500, exited(1))
    kinds = [change.body["kind"] for change in changes(view, decide(view))]
    assert "Job" in kinds and "PersistentVolumeClaim" not in kinds


def test_a_remark_on_a_success_stays():
    last = report(
        state="Succeeded", notice={"reason": "NoSignal", "message": "Nothing was learnt."}
    )
    status = status_of(make_view(make_job(), 100, exited(0, last.model_dump_json())))
    assert (status.phase, status.message) == ("Succeeded", "Nothing was learnt.")


@pytest.mark.parametrize(
    ("unready_since", "others", "fails"), [(0, [], True), (60, [], False), (0, [{}], False)]
)
def test_only_replicas_that_never_serve_fail_the_job(unready_since, others, fails):
    last = {"terminated": {"exitCode": 1, "startedAt": at(50)}}
    vllm = {"name": "vllm", "restartCount": 9, "state": {"waiting": {}}, "lastState": last}
    unready = [condition("Ready", False, unready_since)]
    broken = {"status": {"containerStatuses": [vllm], "conditions": unready}}
    assert bool(decide(make_view(make_job(), 100, replicas=[broken, *others])).ending) == fails
    trained = make_job(status=Status(step=1))
    assert not decide(make_view(trained, 100, replicas=[broken, *others])).ending
    assert bool(decide(make_view(trained, 700, replicas=[broken, *others])).ending) == fails


def test_a_half_placed_job_lets_go_but_one_that_can_train_does_not():
    def after(seconds, replicas):
        status = status_of(make_view(make_job(), 0, replicas=replicas))
        view = make_view(make_job(status=status), seconds, replicas=replicas)
        return {each.kind for each in deletions(view, decide(view))}

    assert after(299, [UNPLACED]) == after(9999, [UNPLACED, {}]) == set()
    assert after(450, [UNPLACED]) == {"Job", "StatefulSet"}


@pytest.mark.parametrize(("shared", "replaced"), [({"mode": "DRA"}, ["replica-0"]), (None, [])])
def test_on_a_shared_gpu_an_old_replica_makes_room_at_once(shared, replaced):
    old = {"metadata": {"annotations": {REVISION: "old"}}}
    view = make_view(make_job(sharedGPU=shared, inference={"replicas": 2}), 0, replicas=[old, {}])
    view.workload("inference").status = {"observedGeneration": 1}
    assert [each.name for each in deletions(view, decide(view))] == replaced


@pytest.mark.parametrize(("seconds", "named"), [(59, False), (60, True)])
def test_a_new_claim_is_given_time_to_bind(seconds, named):
    why = [
        condition("PodScheduled", False, message="pod has unbound immediate PersistentVolumeClaims")
    ]
    waiting = UNPLACED | {"status": UNPLACED["status"] | {"conditions": why}}
    assert ("fits no node" in status_of(make_view(make_job(), seconds, waiting)).message) == named


def test_a_pod_that_waits_for_its_queue_says_so():
    gate = [condition("PodScheduled", False, reason="SchedulingGated")]
    gated = UNPLACED | {"status": UNPLACED["status"] | {"conditions": gate}}
    assert "queue" in status_of(make_view(make_job(), 0, gated, [gated])).message


@pytest.mark.parametrize(("step_seconds", "limit"), [(1, 600), (100, 1000)])
def test_a_run_that_makes_no_steps_says_so(step_seconds, limit):
    pace = {"tokensPerSecond": 1, "stepSeconds": step_seconds, "secondsRemaining": 1}

    def status(before, seconds, step):
        poll = PollResult(report(progress={"step": step, "throughput": pace}))
        return status_of(make_view(make_job(status=before), seconds, poll=poll))

    first = status(None, 0, 3)
    assert status(first, limit - 1, 3) == first
    stalled = status(first, limit, 3)
    assert "No step has finished" in stalled.message
    assert status(stalled, limit + 60, 3) == stalled
    assert status(stalled, limit + 61, 4).message == ""


def test_a_silent_trainer_keeps_its_last_figures_and_is_named():
    before = status_of(make_view(make_job(), 0, poll=PollResult(report(progress={"step": 3}))))
    silence = PollResult(error="no answer", silent_since=START)
    assert status_of(make_view(make_job(status=before), 5, poll=silence)) == before
    status = status_of(make_view(make_job(status=before), 10, poll=silence))
    assert (status.phase, status.step) == ("Running", 3) and "no answer" in status.message


@pytest.mark.parametrize("fields", [{"state": "Starting"}, {"attempt": 0, "progress": {"step": 9}}])
def test_a_report_that_knows_nothing_or_is_of_another_attempt_changes_no_figure(fields):
    before = status_of(make_view(make_job(), 0, poll=PollResult(report(progress={"step": 3}))))
    view = make_view(make_job(status=before), 5, poll=PollResult(report(**fields)))
    assert status_of(view).step == 3


def test_a_node_that_keeps_ending_the_trainer_is_named_and_the_waits_grow():
    pressure = condition("DisruptionTarget", message="The node was low on memory")
    view = make_view(make_job(), 101, exited(137, conditions=[pressure]))
    view.leader_job.annotations[DISRUPTIONS] = "3"
    (ready,) = (each for each in status_of(view).conditions if each.type == "Ready")
    assert ready.reason == "TrainerDisrupted" and "low on memory" in ready.message
    assert view.wake == START + timedelta(seconds=180)
    view.now = view.wake
    assert (decide(view).launch.disruptions, decide(view).launch.restarts) == (4, 0)
    assert decide(replace(view, job=make_job(status=Status(step=1)))).launch.disruptions == 0


def test_a_suspended_job_tells_of_a_failed_last_checkpoint():
    last = report(state="Stopped", notice={"reason": "CheckpointFailed", "message": "disk full"})
    view = make_view(make_job(suspend=True), 100, exited(143, last.model_dump_json()), replicas=[])
    view.children.remove(view.workload("inference"))
    status = status_of(view)
    assert status.phase == "Suspended" and "disk full" in status.message
    later = replace(view, job=make_job(status=status, suspend=True), children=[])
    assert status_of(later).message == status.message


def test_an_edit_ends_the_wait_of_a_released_job():
    for generation, waits in (1, True), (0, False):
        status = Status(observed_generation=generation, retry_time=START + timedelta(seconds=600))
        assert bool(decide(make_view(make_job(status=status), 0)).retry_time) == waits


@pytest.mark.parametrize(
    ("state", "reason", "seconds", "expected"),
    [
        ("Starting", "NoReplicas", 1799, ("True", "NoReplicas")),
        ("Starting", "NoReplicas", 1800, ("False", "Stalled")),
        ("Starting", "DownloadingModel", 9999, ("True", "DownloadingModel")),
        ("Starting", "ModelDownloadFailing", 1, ("False", "ModelDownloadFailing")),
        ("Running", "NoSignal", 599, ("True", "NoSignal")),
        ("Running", "NoSignal", 600, ("False", "Stalled")),
        ("Running", "Evaluating", 9999, ("True", "Evaluating")),
        ("Running", "RewardsFailing", 600, ("False", "RewardsFailing")),
    ],
)
def test_which_notices_mean_no_progress(state, reason, seconds, expected):
    poll = PollResult(report(state=state, notice={"reason": reason, "message": "why"}))
    job = make_job(status=status_of(make_view(make_job(), 0, poll=poll)))
    conditions = status_of(make_view(job, seconds, poll=poll)).conditions
    assert [(c.status, c.reason) for c in conditions if c.type == "Progressing"] == [expected]


@pytest.mark.parametrize(("seconds", "reason"), [(1499, "Training"), (1500, "Stalled")])
def test_a_stall_counts_from_the_end_of_an_evaluations_hold(seconds, reason):
    held = PollResult(report(state="Running", notice={"reason": "Evaluating", "message": "why"}))
    job = make_job()
    for now in 0, 900:
        job = make_job(status=status_of(make_view(job, now, poll=held)))
    status = status_of(make_view(job, seconds, poll=PollResult(report(state="Running"))))
    assert [c.reason for c in status.conditions if c.type == "Progressing"] == [reason]


def test_a_claim_that_another_node_holds_is_named():
    pending = {"status": {"phase": "Pending", "conditions": [], "containerStatuses": None}}
    view = make_view(make_job(), 5, replicas=[pending])
    message = 'Multi-Attach error for volume "models" Volume is already used by pod(s) trainer'
    view.warnings = {"replica-0": [WarningEvent(START, message, "FailedAttachVolume")]}
    assert "model.cache needs ReadWriteMany" in status_of(view).message


def test_a_job_that_was_admitted_before_a_rule_existed_still_runs():
    assert decide(make_view(make_job(inference={"args": ["--dtype=half"]}), 0)).runs
