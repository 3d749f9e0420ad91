"""Who waits for a quota, who is released, and when it comes back."""

import weakref
from dataclasses import replace
from datetime import timedelta

import pytest

from rljob.api.status import Status
from rljob_operator.builders import demand
from rljob_operator.job import ManagedJob
from rljob_operator.kube.warnings import WarningEvent
from rljob_operator.objects import JobCache
from rljob_operator.plan import decide
from rljob_operator.surroundings import Surveyor
from rljob_operator.view import JobView, Surroundings
from tests.api.samples import AGENT, NO_LEARNER, SPEC, TEACHER, WARM_START, merged
from tests.operator.views import (
    START,
    UNPLACED,
    at,
    condition,
    make_job,
    make_view,
    observed,
    status_of,
)

GPUS = "requests.nvidia.com/gpu"
WAITS = {"observedGeneration": 1, "conditions": [condition("Scheduled", False, reason="A")]}


def after(seconds):
    return START + timedelta(seconds=seconds)


def quota(hard, used=0, resource=GPUS):
    status = {"hard": {resource: str(hard)}, "used": {resource: str(used)}}
    return observed({"kind": "ResourceQuota", "metadata": {}, "status": status}, "team")


def named(name, status=None, **spec):
    body = {"kind": "RLJob", "metadata": {}, "spec": merged(SPEC, spec), "status": status}
    return ManagedJob(observed(body, name), make_job().config, b"key")


def starts(limit, *jobs):
    """Which of a namespace's jobs would start now. Those that are views have started."""
    views = [each if isinstance(each, JobView) else JobView(each, [], after(60)) for each in jobs]
    around = Surroundings([limit], neighbours=lambda _: views)
    return [bool(decide(replace(view, surroundings=around)).launch) for view in views]


def waiting(status=None, **spec):
    return make_job(status=Status.model_validate(WAITS | (status or {})), **spec)


@pytest.mark.parametrize(
    ("spec", "gpus"),
    [
        ({"inference": {"replicas": 8, "gpus": 2}, "trainer": {"replicas": 3}}, 5),
        ({"teacher": TEACHER | {"replicas": 2}}, 3),
        ({"warmStart": WARM_START}, 2),
        ({"warmStart": WARM_START, "training": {"steps": 0}}, 1),
        (NO_LEARNER | {"evaluation": {"standalone": True, "datasets": [{"name": "test"}]}}, 1),
    ],
    ids=["workers", "teacher", "warm start", "only a warm start", "only an evaluation"],
)
def test_a_job_starts_once_a_quota_has_room_for_the_pods_that_take_it_to_its_end(spec, gpus):
    job = named("job", **spec)
    assert starts(quota(gpus), job) + starts(quota(gpus, used=1), job) == [True, False]


def test_a_job_that_can_never_fit_says_so_once():
    view = JobView(make_job(agent=AGENT), [], START)
    view.surroundings = Surroundings([quota(2, resource="pods")])
    first = status_of(view)
    assert "It needs 3 of pods, and the quota allows 2. Raise the quota, or" in first.message
    assert (first.phase, first.attempt) == ("Pending", 0)
    later = replace(view, job=make_job(status=first, agent=AGENT), now=after(9999))
    later.surroundings = Surroundings([quota(2, used=1, resource="pods")])
    assert status_of(later) == first


def test_older_jobs_go_first_with_their_spare_replicas_unless_they_cannot_start():
    large, wide = named("large", trainer={"gpus": 8}), named("wide", inference={"replicas": 3})
    idle = [named("suspended", suspend=True), named("unread", {"message": "It is too large."})]
    assert starts(quota(7), large, wide, named("a"), named("b")) == [False, True, True, False]
    assert starts(quota(2), *idle, named("a"))[-1]


@pytest.mark.parametrize(("hard", "room"), [(3, False), (4, True)])
def test_a_place_is_kept_for_a_pod_that_a_started_job_has_yet_to_make(hard, room):
    warming_up = make_view(named("first", warmStart=WARM_START), 60, replicas=[])
    assert starts(quota(hard, used=1), named("older"), warming_up)[0] == room


def test_pods_that_are_too_new_to_show_in_the_quota_count():
    second = JobView(named("second"), [], after(1))
    assert starts(quota(3, used=0), make_view(named("first"), 1), second) == [False, False]


def test_a_pod_is_counted_as_kubernetes_counts_it():
    def sized(name, cpu, **more):
        return {"name": name, "image": "it", "resources": {"limits": {"cpu": cpu}}, **more}

    def cpus(*inits):
        main = {"name": "trainer", "resources": {"requests": {"cpu": "1500m"}}}
        job = make_job(podTemplate={"spec": {"containers": [main], "initContainers": [*inits]}})
        amounts = demand.of_pods(job, {"trainer": 2})
        return demand.quantity(amounts["requests.cpu"]), demand.quantity(amounts["cpu"])

    beside = sized("beside", 0.25, restartPolicy="Always")
    assert cpus(sized("small", 1), beside) == ("3500m", "3500m")
    assert cpus(beside, sized("large", "4")) == ("8500m", "8500m")
    assert cpus(sized("faulty", "plenty")) == cpus(sized("faulty", [])) == ("0", "0")


@pytest.mark.parametrize(
    ("quotas", "released"),
    [([], False), ([quota(9, resource="services")], False), ([quota(2, used=2)], True)],
)
def test_pods_without_a_node_stay_for_an_autoscaler_unless_they_hold_quota_too_long(
    quotas, released
):
    view = make_view(waiting(), 299, UNPLACED, [UNPLACED])
    view.surroundings = Surroundings(quotas)
    assert not decide(view).retry_time
    assert bool(decide(replace(view, now=after(450))).retry_time) == released


def refused(seconds, error="exceeded quota: team", vacated=None, replicas=({},), **more):
    view = make_view(waiting(**more), seconds, replicas=replicas)
    view.children.remove(view.leader)
    view.warnings = {"job-trainer-1": [WarningEvent(after(1), error, "FailedCreate")]}
    view.surroundings = Surroundings([quota(1, used=1)], vacated=vacated)
    return decide(view).retry_time


def test_a_refusal_releases_a_job_in_seconds_unless_its_own_pods_were_in_the_way():
    assert not refused(9) and refused(10) == after(20)
    assert refused(10, status={"release": {"count": 3, "time": at(0)}}) == after(90)
    assert not refused(200, "violates PodSecurity")
    assert not refused(200, vacated=after(100))
    assert not refused(200, replicas=[{}, {"metadata": {"deletionTimestamp": at(230)}}])
    assert not refused(200, config={"placementTimeoutSeconds": 0})


def test_releases_are_counted_until_the_job_has_its_pods_and_many_lengthen_the_wait():
    def away(count):
        record = {"release": {"count": count, "time": at(0)}}
        status = status_of(make_view(waiting(record), 1000, UNPLACED))
        assert (status.release.count, status.release.time) == (count + 1, after(1000))
        assert (
            status_of(JobView(make_job(status=status), [], after(1001))).release == status.release
        )
        assert not status_of(make_view(waiting(record), 1000)).release
        return (status.retry_time - after(1000)).total_seconds()

    assert 600 <= away(2) <= 900 and 1200 <= away(3) <= 1800


@pytest.mark.parametrize(
    ("count", "freed", "older", "back"),
    [(1, None, 0, 900), (1, 50, 0, 900), (3, 200, 0, 200), (1, 200, 2, 220), (4, 200, 0, 900)],
)
def test_released_jobs_come_back_in_turn_when_another_has_ended(count, freed, older, back):
    released = WAITS | {"retryTime": at(900), "release": {"count": count, "time": at(100)}}
    running = {"conditions": [condition("Scheduled", reason="A")]}
    just_back = {"conditions": [condition("Scheduled", since=205, reason="A")]}
    job = waiting(released)
    others = [running, *[released, just_back][:older]]
    jobs = [*(named(f"job-{n}", each).seen for n, each in enumerate(others)), job.seen]
    around = Surroundings(jobs=lambda: [*jobs, named("younger", released).seen])
    view = JobView(job, [], after(back))
    view.surroundings = around._replace(freed=freed and after(freed))
    assert decide(view).launch and not decide(replace(view, now=after(back - 1))).launch


def test_a_view_is_freed_without_the_garbage_collector():
    view = make_view(make_job(), 0)
    view.surroundings = Surveyor(JobCache(lambda uid: None), lambda seen: None).around(view)
    decide(view)
    gone = weakref.ref(view)
    del view
    assert gone() is None
