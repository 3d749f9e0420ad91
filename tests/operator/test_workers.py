"""A trainer of several pods, against the real Job controller and scheduler."""

from rljob.api.errors import EXIT_WORKER_LOST
from rljob_operator.objects import ATTEMPT_LABEL, KINDS
from tests.operator.room.quotas import set_quota


def started(job, attempt, workers):
    """The leader, its coordinator, and the workers."""

    def ready():
        pods = job.live_pods("worker")
        current = all(pod["metadata"]["labels"][ATTEMPT_LABEL] == str(attempt) for pod in pods)
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        return current and len(running) == len(pods) == workers and [pods]

    leader, coordinator = job.running(attempt)
    return leader, coordinator, *job.until(ready)


def test_lost_workers_restart_the_group_and_only_crashes_count(apply, site):
    job, kubelet = apply(trainer={"replicas": 3}, backoffLimit=1), site.kubelet

    _, _, (first, _) = started(job, 1, workers=2)
    name = first["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    site.cluster.request("POST", KINDS["Pod"].path(job.namespace, name) + "/eviction", eviction)

    leader, _, (first, second) = started(job, 2, workers=2)
    site.operator.stop()
    kubelet.exit(leader, 1, "connection closed by peer")
    kubelet.exit(second, EXIT_WORKER_LOST)
    site.cluster.delete("Pod", job.namespace, first["metadata"]["name"], gracePeriodSeconds=0)
    job.until(lambda: not site.cluster.get("Pod", job.namespace, first["metadata"]["name"]))
    site.operator.start()

    leader, _, (first, second) = started(job, 3, workers=2)
    assert job.status["restarts"] == 0
    kubelet.exit(leader, EXIT_WORKER_LOST)
    kubelet.exit(second, EXIT_WORKER_LOST)
    job.wait_for("Progressing", "False", "TrainerDisrupted")
    kubelet.exit(first, 137, reason="OOMKilled")

    _, _, (first, _) = started(job, 4, workers=2)
    assert job.status["restarts"] == 1
    kubelet.exit(first, 1, "CUDA error: uncorrectable ECC error")
    message = job.wait_for("Failed", reason="BackoffLimitExceeded")["message"]
    assert first["metadata"]["name"] in message and message.endswith("ECC error")
    job.until(lambda: not job.live_pods())
    assert site.cluster.get("Pod", job.namespace, first["metadata"]["name"]), "its logs stay"


def test_the_group_grows_shrinks_is_suspended_and_ends(apply, site):
    job = apply(backoffLimit=0)
    started(job, 1, workers=0)
    job.edit(trainer={"replicas": 3, "gpus": 2, "shardModel": True})
    _, coordinator, _ = started(job, 2, workers=2)
    assert coordinator.settings.spec.trainer.ranks == 6
    job.wait_for("SettingsApplied")
    job.edit(trainer={"replicas": 2})
    started(job, 3, workers=1)
    assert coordinator.settings.spec.trainer.ranks == 6, "the old leader is not misled"

    job.edit(suspend=True)
    job.wait(phase="Suspended")
    assert not job.live_pods()
    job.edit(suspend=False)
    started(job, 4, workers=1)
    site.cluster.delete("Job", job.namespace, "job-worker-4")
    started(job, 5, workers=1)
    assert job.succeed(5)["restarts"] == 0
    job.until(lambda: not job.live_pods() and not job.children("Job", "worker"))


def test_a_worker_that_is_refused_or_fits_no_node_is_named(apply, site, namespace):
    site.cluster.add_node(namespace, gpus=3)
    set_quota(site.cluster, namespace, "jobs", {"count/jobs.batch": 1})
    site.kubelet.starts = lambda pod: False
    here = {"spec": {"nodeSelector": {"kubernetes.io/hostname": namespace}}}
    job = apply(trainer={"replicas": 2, "gpus": 2, "podTemplate": here})
    assert "Job job-worker-1" in job.wait_for("Progressing", "False", "ObjectRefused")["message"]
    job.pod("trainer")
    site.cluster.delete("ResourceQuota", namespace, "jobs")
    message = job.wait_for("Progressing", "False", "Unschedulable")["message"]
    assert "job-worker-1" in message and "lower trainer.replicas" in message
    job.wait_for("Scheduled", "False")
    site.cluster.patch("Node", None, namespace, {"spec": {"unschedulable": True}})
