"""A job with a warm start has no replicas until its trainer asks for them."""

import pytest

from rljob.api.status import Status
from rljob_operator.builders import trainer
from rljob_operator.objects import FIRST_STEP
from rljob_operator.plan import decide
from rljob_operator.view import PollResult
from tests.api.samples import AGENT, TEACHER, WARM_START
from tests.operator.test_diagnosis import blocked
from tests.operator.test_failed_edits import FAILURES
from tests.operator.test_live_changes import uids
from tests.operator.views import UNPLACED, exited, make_job, make_view, report, status_of

LEARNING = {"reason": "WarmStart", "message": "learning demonstrations"}
NO_REPLICAS = {"reason": "NoReplicas", "message": "none has called in"}
ONLY = {"training": {"steps": 0}}


def supervised(step, wanted=False, **more):
    """The fields of a report."""
    progress = {"warmStart": {"step": step, "steps": 50, "replicasWanted": wanted} | more}
    return {"progress": progress, "notice": LEARNING if step < 50 else NO_REPLICAS}


def roles(job):
    return sorted(pod["metadata"]["labels"]["rljob.dev/role"] for pod in job.live_pods())


def test_the_other_pods_come_when_wanted_and_then_stay(apply, site):
    job = apply(warmStart=WARM_START, teacher=TEACHER, agent=AGENT)
    _, coordinator = job.running()
    coordinator.fields |= supervised(12)
    status = job.wait(progress="warm start 12/50", message=LEARNING["message"])
    assert status["inference"]["summary"] == "0/0"
    job.edit(inference={"replicas": 2, "image": "newer"})
    for kind in ("SettingsApplied", "Scheduled", "Ready", "Progressing"):
        job.wait_for(kind)
    assert roles(job) == ["trainer"]

    job.edit(suspend=True)
    job.wait(phase="Suspended", progress="warm start 12/50")
    job.edit(suspend=False)
    pod, coordinator = job.running(attempt=2)
    assert roles(job) == ["trainer"] and job.status["warmStart"]["step"] == 12

    coordinator.fields |= supervised(40, wanted=True)
    job.wait(inference__summary="2/2", teacher__ready=1, warmStart__replicasWanted=True)
    assert job.pod("sandbox") and job.pod("inference")["spec"]["containers"][0]["image"] == "newer"
    before = uids(job.live_pods()) - uids([pod])
    site.kubelet.exit(pod, 1)
    pod, coordinator = job.running(attempt=3)
    coordinator.fields |= supervised(30)  # from an earlier checkpoint
    job.wait(progress="warm start 30/50", warmStart__replicasWanted=True)
    assert uids(job.live_pods()) - uids([pod]) == before

    coordinator.fields |= supervised(50, wanted=True)
    job.wait(progress="0/10")
    job.edit(suspend=True)
    job.wait(phase="Suspended")
    site.kubelet.starts = lambda pod: False  # so no trainer asks for them
    job.edit(suspend=False)
    job.until(lambda: roles(job) == ["inference", "inference", "sandbox", "teacher", "trainer"])
    assert not [event for event in job.events() if event["reason"] in ("WarmStart", "NoReplicas")]


def test_a_job_that_is_only_a_warm_start_succeeds_with_its_trainer_alone(apply, site):
    job = apply(warmStart=WARM_START, **ONLY)
    pod, coordinator = job.running()
    assert roles(job) == ["trainer"]
    last = coordinator.report(**supervised(50) | {"state": "Succeeded", "notice": None})
    site.kubelet.exit(pod, 0, last)
    job.wait(phase="Succeeded", progress="warm start 50/50", warmStart__replicasWanted=False)
    job.until(lambda: "Succeeded at warm start 50/50." in [e["message"] for e in job.events()])


def test_a_template_that_the_replicas_could_not_use_shows_before_the_warm_start(apply):
    job = apply(warmStart=WARM_START, inference={"podTemplate": {"spec": {"nodeSelecter": {}}}})
    blocked(job, "ObjectRefused", "StatefulSet job-inference", "nodeSelecter")
    assert not job.children("Pod")


def view_at(seconds, status, fields, spec=None, replicas=(), **pods):
    """The replicas' StatefulSet is scaled to the pods given."""
    job = make_job(status=status, warmStart=WARM_START, **spec or {})
    view = make_view(job, seconds, replicas=replicas, poll=PollResult(report(**fields)), **pods)
    view.workload("inference").spec["replicas"] = len(replicas)
    return view


def follow(*moments, status=None, **options):
    """The status after a report at each of some times."""
    for seconds, fields in moments:
        status = status_of(view_at(seconds, status, fields, **options))
    return status


def reason(status, kind):
    (found,) = (each for each in status.conditions if each.type == kind)
    return found.status, found.reason


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (supervised(3), ("True", "WarmStart")),
        (supervised(2), ("False", "Stalled")),
        (supervised(2, secondsRemaining=48 * 200), ("True", "WarmStart")),
        (
            supervised(3) | {"notice": {"reason": "LearnerStuck", "message": ""}},
            ("False", "LearnerStuck"),
        ),
    ],
    ids=["goes on", "stands still", "is slow", "says why"],
)
def test_supervised_steps_are_progress_and_no_replica_is_missed(last, expected):
    status = follow((10, supervised(1)), (5000, supervised(2)), (6000, last))
    assert reason(status, "Progressing") == expected and status.phase == "Running"
    assert reason(status, "Scheduled")[0] == "True" and not status.retry_time


@pytest.mark.parametrize("state", ["Running", "Starting"])
def test_the_wait_for_the_first_replica_is_timed_from_the_end_of_the_warm_start(state):
    done = supervised(50, wanted=True) | {"state": state}
    status = follow((10, supervised(1)), (9000, done), (10_000, done), replicas=[{}])
    assert reason(status, "Progressing") == ("True", "NoReplicas")
    status = follow((11_000, done), status=status, replicas=[{}])
    assert reason(status, "Progressing") == ("False", "Stalled")


@pytest.mark.parametrize("cause", ["RewardsFailing", "TeacherUnavailable"])
def test_trouble_in_the_first_step_after_it_is_trouble(cause):
    done = supervised(50, wanted=True) | {"notice": {"reason": cause, "message": ""}}
    status = follow((10, supervised(1)), (20, done), replicas=[{}])
    assert reason(status, "Progressing") == ("False", cause)


def test_a_job_that_only_evaluates_or_skips_its_warm_start_is_not_stalled():
    evaluates = ONLY | {"evaluation": {"datasets": [{"name": "test"}]}}
    slow = supervised(0, wanted=True) | {"notice": None}
    pace = {"tokensPerSecond": 1, "stepSeconds": 900, "secondsRemaining": 1}
    slow["progress"] |= {"step": 4, "throughput": pace}
    status = follow((10, slow), (1000, slow), replicas=[{}])
    assert reason(status, "Progressing") == ("True", "Training")

    status, job = None, lambda status: make_job(status=status, **evaluates)
    for seconds in (10, 1000):
        status = status_of(make_view(job(status), seconds, poll=PollResult(report())))
    assert reason(status, "Progressing") == ("True", "Training")


def test_replicas_that_fit_nowhere_release_the_job_only_after_the_warm_start():
    moments = [(10 + 500 * n, supervised(40 + n, wanted=True)) for n in range(3)]
    status = follow(*moments, replicas=[UNPLACED])
    assert reason(status, "Progressing") == ("True", "Unschedulable") and not status.retry_time
    done = supervised(50, wanted=True)
    status = follow((1500, done), (1700, done), status=status, replicas=[UNPLACED])
    assert reason(status, "Progressing") == ("False", "Unschedulable") and not status.retry_time
    assert follow((2000, done), status=status, replicas=[UNPLACED]).retry_time


@pytest.mark.parametrize(
    ("stored", "fields", "spec", "wanted"),
    [
        ({}, {"state": "Starting"}, {}, False),
        ({}, supervised(50, wanted=True) | {"state": "Starting"}, {}, True),
        ({"step": 3}, {"state": "Starting"}, {}, True),
        (supervised(45, wanted=True)["progress"], {"state": "Starting"}, {}, True),
        (supervised(45)["progress"], {"state": "Starting"}, {}, False),
        ({}, supervised(50, wanted=True), ONLY, False),
    ],
)
def test_when_a_job_without_replicas_gets_them(stored, fields, spec, wanted):
    assert view_at(10, Status.model_validate(stored), fields, spec).wanted("inference") == wanted


def test_an_attempt_that_has_yet_to_read_its_checkpoint_does_not_set_the_status_back():
    status = Status.model_validate({"step": 7} | supervised(50, wanted=True)["progress"])
    status = follow((10, supervised(50, wanted=True) | {"state": "Starting"}), status=status)
    assert status.progress == "7/10"


@pytest.mark.parametrize(("step", "disruptions"), [(5, 1), (6, 0)])
def test_a_supervised_step_resets_the_wait_after_evictions(step, disruptions):
    before = make_job(status=follow((10, supervised(5))), warmStart=WARM_START)
    evicted = exited(137, reason="ContainerStatusUnknown")
    view = view_at(200, follow((20, supervised(step))), supervised(step), trainer_pod=evicted)
    made = trainer.leader_job(before, trainer.Launch(1))["metadata"]["annotations"]
    view.leader_job.annotations[FIRST_STEP] = made[FIRST_STEP]
    assert decide(view).launch.disruptions == disruptions


def test_supervised_steps_do_not_prove_an_edit_of_replicas_that_have_not_run():
    edit = {"inference": {"args": ["--wrong"]}}
    steps = [(10 * n, supervised(n, wanted=True)) for n in range(2, 6)]
    status = follow(*steps, status=follow((10, supervised(1))), spec=edit, replicas=[{}])
    status = follow((1000, supervised(50, wanted=True)), status=status, spec=edit, **FAILURES[-1])
    assert status.phase == "Pending" and "Undo or mend the edit" in status.message


@pytest.mark.parametrize(("steps", "phase"), [(0, "Pending"), (2, "Failed")])
def test_they_do_prove_an_edit_of_a_job_that_is_only_a_warm_start(steps, phase):
    edit = ONLY | {"trainer": {"image": "newer"}}
    status = follow((10, supervised(1)), spec=ONLY)
    status = follow(*[(20, supervised(1 + n)) for n in range(steps + 1)], status=status, spec=edit)
    assert follow((200, supervised(3)), status=status, spec=edit, **FAILURES[1]).phase == phase
