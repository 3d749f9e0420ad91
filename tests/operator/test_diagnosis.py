"""Whatever holds a job up shows on it, stands still, and clears when it is mended."""

import itertools

import pytest

from rljob_operator.objects import KINDS
from tests.operator.kubelet import now, pod_status, terminated, waiting
from tests.operator.room.quotas import set_quota


def blocked(job, reason, *words):
    def shown():
        status = job.status  # read once: the next may be about another pod
        return all(word in status.get("message", "") for word in words) and status

    status = job.until(shown)
    (progressing,) = (each for each in status["conditions"] if each["type"] == "Progressing")
    assert (progressing["status"], progressing["reason"]) == ("False", reason)
    assert progressing["message"] == status["message"]


def test_a_quota(apply, site, namespace):
    set_quota(site.cluster, namespace, "gpus", {"requests.nvidia.com/gpu": 0})
    job = apply()
    blocked(job, "PodRefused", "exceeded quota: gpus", "Raise the quota")
    site.cluster.delete("ResourceQuota", namespace, "gpus")
    job.running()
    assert job.status["message"] == ""


def test_pod_security(apply):
    job = apply(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})
    blocked(job, "PodRefused", "violates PodSecurity", "runAsUser=0")
    job.edit(podTemplate=None)
    job.running(attempt=2)


def test_no_free_gpu_and_a_missing_claim(apply, site, namespace):
    site.cluster.add_node(
        namespace, gpus=0, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]
    )
    job = apply(
        model={"cache": {"claimName": "models"}},
        podTemplate={"spec": {"nodeSelector": {"kubernetes.io/hostname": namespace}}},
    )
    blocked(job, "Unschedulable", 'persistentvolumeclaim "models" not found', "Create the claim")
    shape = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/models"}}
    site.cluster.create("PersistentVolume", None, namespace, spec=shape | volume)
    request = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": namespace}
    site.cluster.create("PersistentVolumeClaim", namespace, "models", spec=shape | request)
    blocked(job, "Unschedulable", "Insufficient nvidia.com/gpu", "add GPUs")
    assert job.status["phase"] == "Pending"
    gpus = {"status": {"allocatable": {"nvidia.com/gpu": "2"}}}
    site.cluster.patch("Node", None, f"{namespace}/status", gpus)
    job.running()
    site.cluster.patch("Node", None, namespace, {"spec": {"unschedulable": True}})


def test_what_only_the_kubelet_knows(apply, site):
    site.kubelet.starts = lambda pod: False
    job = apply()
    trainer, replica = job.pod("trainer"), job.pod("inference")
    site.kubelet.set(trainer, pod_status(trainer, "Pending", trainer=waiting("ContainerCreating")))
    site.cluster.create(
        "Event",
        job.namespace,
        "mount",
        involvedObject={
            "kind": "Pod",
            "namespace": job.namespace,
            "uid": trainer["metadata"]["uid"],
        },
        type="Warning",
        reason="FailedMount",
        message='MountVolume.SetUp failed for volume "code" : configmap "my-task" not found',
        lastTimestamp=now(),
    )
    blocked(job, "VolumeUnavailable", 'configmap "my-task" not found')

    lacks = waiting("CreateContainerConfigError", 'secret "hub-token" not found')
    site.kubelet.set(trainer, pod_status(trainer, "Pending", trainer=lacks))
    blocked(job, "ContainerConfigError", 'secret "hub-token" not found')

    site.kubelet.start(trainer)
    site.kubelet.set(replica, pod_status(replica, vllm=terminated(137, reason="OOMKilled")))
    blocked(job, "OOMKilled", "job-inference-0", "raise its memory limit")
    site.kubelet.set(replica, {"phase": "Failed", "reason": "Evicted", "message": "Low on disk."})
    blocked(job, "ReplicaEvicted", "Low on disk.")
    site.kubelet.reset()
    job.running()
    assert job.status["message"] == ""
    warnings = [event["reason"] for event in job.events() if event["type"] == "Warning"]
    assert list(dict.fromkeys(warnings)) == [
        "VolumeUnavailable",
        "ContainerConfigError",
        "OOMKilled",
        "ReplicaEvicted",
    ]


def test_a_deleted_token_secret_comes_back_when_a_pod_misses_it(apply, site):
    job = apply()
    job.running()
    secret = job.children("Secret")[0]
    name, pod = secret["metadata"]["name"], job.pod("inference")
    site.cluster.delete("Secret", job.namespace, name)
    lacks = waiting("CreateContainerConfigError", f'secret "{name}" not found')
    site.kubelet.set(pod, pod_status(pod, sidecar=lacks))
    assert job.until(lambda: job.children("Secret"))[0]["data"] == secret["data"]


def test_the_trainers_notice_shows_and_each_of_its_warnings_is_one_event(apply):
    job = apply()
    _, coordinator = job.running()
    coordinator.fields["warnings"] = [{"reason": "NoReplay", "message": "This is an MoE model."}]
    coordinator.fields["notice"] = {"reason": "RewardOutage", "message": "The grader is down."}
    blocked(job, "RewardOutage", "The grader is down.")
    coordinator.fields |= {"notice": None, "progress": {"step": 1}}
    job.wait(step=1, message="")
    reasons = [event["reason"] for event in job.events()]
    assert reasons.count("NoReplay") == reasons.count("RewardOutage") == 1


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("Service", "job-trainer", {"spec": {"ports": [{"port": 80}]}}),
        ("ConfigMap", "job-settings", {"data": {"mine": "yes"}}),
    ],
)
def test_an_object_with_a_childs_name_is_left_alone(apply, site, namespace, kind, name, content):
    theirs = site.cluster.create(kind, namespace, name, **content)
    job = apply()
    blocked(job, "NameTaken", f"{kind} {name} is not this job's")
    assert site.cluster.get(kind, namespace, name) == theirs
    assert not job.children("Pod")
    site.cluster.delete(kind, namespace, name)
    job.running()


def test_idle_finished_and_stuck_jobs_make_no_writes(apply, site, namespace):
    site.kubelet.starts = lambda pod: (
        not pod["metadata"]["name"].startswith(("image-tr", "marker-tr"))
    )
    site.cluster.create("ConfigMap", namespace, "taken-settings")
    idle, done, taken, image, marker = map(apply, ("idle", "done", "taken", "image", "marker"))
    refused = apply("refused", podTemplate={"spec": {"hostNetwork": True}})
    unplaced = apply("unplaced", podTemplate={"spec": {"nodeSelector": {"no": "such"}}})
    pod = image.pod("trainer")
    site.kubelet.set(pod, pod_status(pod, "Pending", trainer=waiting("ErrImagePull", "denied")))
    idle.running()
    done.succeed()
    done.until(lambda: not done.live_pods() and not done.children("Service"))
    blocked(taken, "NameTaken")
    blocked(image, "ImagePullFailed", "denied")
    blocked(refused, "PodRefused", "trainer pods")
    blocked(unplaced, "Unschedulable", "unplaced-trainer")
    image.wait(inference__ready=1)

    marker_pod, rounds = marker.pod("trainer"), itertools.count()
    refusal = next(
        event
        for event in site.cluster.list("Event", namespace, fieldSelector="reason=FailedCreate")
        if event["involvedObject"]["kind"] == "Job"
    )

    def writes_of_a_round():
        """Repeats each cause in other words, and gives each job a pass."""
        number, events = next(rounds), KINDS["Event"].path(namespace)
        site.proxy.writes.clear()
        state = waiting(("ImagePullBackOff", "ErrImagePull")[number % 2], f"try {number}")
        site.kubelet.set(pod, pod_status(pod, "Pending", trainer=state))
        again = refusal["message"].replace('" is forbidden', f'{number}" is forbidden')
        assert again != refusal["message"]
        event = {key: refusal[key] for key in ("involvedObject", "type", "reason")}
        site.cluster.create(
            "Event", namespace, f"try-{number}", **event, message=again, lastTimestamp=now()
        )
        listings = site.proxy.reads[events]
        marker.until(lambda: site.proxy.reads[events] >= listings + 2)  # one began after it
        for job in idle, done, taken, image, refused, unplaced:
            note = {"metadata": {"annotations": {"round": str(number)}}}
            site.cluster.patch("RLJob", namespace, job.name, note)

        # Watches and the queue keep their order, so the marker's passes come after the others'.
        state = waiting("CreateContainerConfigError", f"round {number}")
        site.kubelet.set(marker_pod, pod_status(marker_pod, "Pending", trainer=state))
        blocked(marker, "ContainerConfigError", f"round {number}")
        marker.wait(observedGeneration=marker.edit(backoffLimit=100 + number))
        return [write for write in site.proxy.writes if "marker" not in write[1]]

    marker.until(lambda: not writes_of_a_round())  # the last events of their starts
    assert [writes_of_a_round() for _ in range(2)] == [[], []]
