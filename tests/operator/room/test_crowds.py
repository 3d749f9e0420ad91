"""More jobs than there is room for, with the real scheduler and the real quota controller."""

from collections import defaultdict

from rljob_operator.objects import JOB_LABEL, ROLE_LABEL
from tests.operator.cluster import until
from tests.operator.jobs import Handle
from tests.operator.room.quotas import set_quota

GPUS = "requests.nvidia.com/gpu"
WHOLE = {"trainer", "inference"}


def allow_gpus(cluster, namespace, gpus, **more):
    set_quota(cluster, namespace, "gpus", {GPUS: gpus}, **more)


def holdings(cluster, namespace, *, placed_only):
    """The roles of which each job holds a pod, at one moment."""
    held = defaultdict(set)
    for pod in cluster.list("Pod", namespace):
        live = pod["status"]["phase"] not in ("Succeeded", "Failed")
        if live and ("nodeName" in pod["spec"] or not placed_only):
            held[pod["metadata"]["labels"][JOB_LABEL]].add(pod["metadata"]["labels"][ROLE_LABEL])
    return dict(held)


def run_in_pairs(jobs, **how):
    """Ends a pair of jobs only once they have all the room, so a lasting partial hold fails."""
    cluster, namespace, order = jobs[0].cluster, jobs[0].namespace, []
    left = {job.name: job for job in jobs}

    def pair():
        held = holdings(cluster, namespace, **how)
        if list(held.values()) != [WHOLE, WHOLE] or held.keys() - left.keys():
            return None
        # A job may get its last node just as it is released.
        scheduled = (left[name].condition("Scheduled").get("status") for name in held)
        return set(scheduled) == {"True"} and held

    while left:
        for name in sorted(until(pair, describe=lambda: holdings(cluster, namespace, **how))):
            job = left.pop(name)
            assert job.succeed(job.wait(phase="Running")["attempt"])["restarts"] == 0
            order.append(name)
    return order


def reasons(job):
    return [event["reason"] for event in job.events()]


def test_six_jobs_take_turns_in_a_quota_for_two(apply, site, namespace):
    allow_gpus(site.cluster, namespace, 5)  # the odd GPU tempts a third
    jobs = [apply(f"job-{number}") for number in range(6)]
    for job in jobs[2:]:
        message = job.wait_for("Progressing", "False", "PodRefused")["message"]
        assert f"It needs 2 of {GPUS}, and the quota allows 5" in message
        assert not job.children("StatefulSet") and not job.status["attempt"]

    assert run_in_pairs(jobs, placed_only=False) == [job.name for job in jobs]
    assert [job.status["attempt"] for job in jobs] == [1] * 6


def test_spare_replicas_leave_the_trainer_its_quota(apply, site, namespace):
    allow_gpus(site.cluster, namespace, 3)
    job = apply(inference={"replicas": 4})
    job.wait(phase="Running", attempt=1, inference__summary="2/4")


def test_a_refusal_that_was_not_foreseen_frees_the_quota_without_the_long_wait(
    apply, site, namespace
):
    allow_gpus(site.cluster, namespace, 2, scopes=["NotTerminating"])
    job = apply(trainer={"gpus": 2})
    released = job.until(lambda: [e for e in job.events() if e["reason"] == "PodsReleased"])
    assert "exceeded quota: gpus" in released[0]["message"]
    job.until(lambda: not job.live_pods())
    site.cluster.delete("ResourceQuota", namespace, "gpus")
    job.wait(phase="Running", restarts=0, inference__ready=1)


def test_a_job_that_loses_its_trainers_quota_gives_up_the_rest(apply, site, namespace):
    allow_gpus(site.cluster, namespace, 2)
    job = apply()
    pod, _ = job.running()

    allow_gpus(site.cluster, namespace, 1)
    site.cluster.delete("Pod", namespace, pod["metadata"]["name"])
    job.until(lambda: "The job has no pods" in job.status.get("message", ""))
    assert not job.live_pods() and "PodsReleased" in reasons(job)
    allow_gpus(site.cluster, namespace, 2)
    job.running(attempt=3)
    assert job.status["restarts"] == 0


def crowd(site, namespace, gpus, count, **spec):
    """Jobs on a node of their own, at the worst: their replicas take it before any trainer may."""
    site.use(placementTimeoutSeconds=2)
    site.cluster.add_node(namespace, gpus, [{"key": "ours", "effect": "NoSchedule"}])
    here = {"nodeSelector": {"kubernetes.io/hostname": namespace}, "tolerations": [{"key": "ours"}]}
    held_back = {"podTemplate": {"spec": {"nodeSelector": {"trainers": "yes"}}}}
    spec |= {"podTemplate": {"spec": here}, "trainer": held_back, "backoffLimit": 0}
    jobs = [Handle(site.cluster, site.kubelet, namespace, f"job-{n}", **spec) for n in range(count)]
    until(lambda: any("PodsReleased" in reasons(job) for job in jobs))
    site.cluster.patch("Node", None, namespace, {"metadata": {"labels": {"trainers": "yes"}}})
    return jobs


def test_six_jobs_share_nodes_for_two(site, namespace):
    assert len(run_in_pairs(crowd(site, namespace, gpus=4, count=6), placed_only=True)) == 6


def test_a_job_whose_own_replicas_took_its_trainers_place_comes_back_trainer_first(site, namespace):
    (job,) = crowd(site, namespace, gpus=3, count=1, inference={"replicas": 4})
    status = job.wait(phase="Running", inference__summary="2/4", inference__replicas=4)
    assert "release" not in status and status["restarts"] == 0
