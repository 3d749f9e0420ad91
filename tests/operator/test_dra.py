"""`sharedGPU: {mode: DRA}`, against the real scheduler and claim controller."""

import pytest

from tests.api.samples import TEACHER, WARM_START
from tests.operator.cluster import until

DRIVER = "gpu.nvidia.com"
SHARED = {"mode": "DRA"}


@pytest.fixture(scope="module")
def devices(control):
    """Three nodes of two GPUs, as NVIDIA's driver would advertise them, and no device plugin."""
    selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    control.create("DeviceClass", None, DRIVER, spec={"selectors": [selector]})
    nodes = [f"dra-{number}" for number in range(3)]
    for node in nodes:
        control.add_node(node, gpus=0, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        gpus = [{"name": "gpu-0"}, {"name": "gpu-1"}]
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": gpus}
        control.create("ResourceSlice", None, node, spec=spec)
    return {(node, gpu) for node in nodes for gpu in ("gpu-0", "gpu-1")}


def allocation(job):
    (claim,) = job.children("ResourceClaim")
    return claim["status"].get("allocation")


def device(job):
    """The one that all the job's pods have."""
    job.wait_for("Ready")
    (claim,), pods = job.children("ResourceClaim"), job.live_pods()
    (result,) = claim["status"]["allocation"]["devices"]["results"]
    users = {user["uid"] for user in claim["status"]["reservedFor"]}
    assert len(pods) == 2 and users == {pod["metadata"]["uid"] for pod in pods}
    assert {pod["spec"]["nodeName"] for pod in pods} == {result["pool"]}
    return result["pool"], result["device"]


def test_each_job_gets_one_device_for_both_pods_and_frees_it(apply, site, devices):
    jobs = [apply(f"job-{number}", sharedGPU=SHARED) for number in range(len(devices))]
    held = [device(job) for job in jobs]
    assert set(held) == devices

    late = apply("late", sharedGPU=SHARED)
    assert "one free device" in late.wait_for("Progressing", "False", "Unschedulable")["message"]
    jobs[0].edit(suspend=True)
    late.running()
    assert device(late) == held[0] and not allocation(jobs[0])

    jobs[1].succeed()
    until(lambda: not allocation(jobs[1]))
    jobs[0].edit(suspend=False)
    jobs[0].running(attempt=2)
    assert device(jobs[0]) == held[1]


def test_replicas_join_the_trainers_device_after_a_warm_start_and_a_teacher_does_not(
    apply, devices
):
    job = apply(sharedGPU=SHARED, warmStart=WARM_START, teacher=TEACHER | {"gpus": 0})
    trainer, coordinator = job.running()
    assert allocation(job) and len(job.live_pods()) == 1
    coordinator.fields["progress"] = {
        "warmStart": {"step": 50, "steps": 50, "replicasWanted": True}
    }
    job.wait(inference__ready=1, teacher__ready=1)
    (claim,) = job.children("ResourceClaim")
    users = {user["name"] for user in claim["status"]["reservedFor"]}
    assert users == {trainer["metadata"]["name"], "job-inference-0"}


def test_a_cluster_without_dra_or_the_class_or_the_claim(apply, site):
    site.proxy.reroute = lambda path: path.replace("resource.k8s.io/v1", "resource.k8s.io/v0")
    job = apply(sharedGPU=SHARED | {"deviceClassName": "absent"})
    assert "TimeSlicing" in job.wait_for("Progressing", "False", "DRAUnavailable")["message"]
    assert not job.children("Pod")

    site.proxy.reroute = lambda path: path
    message = job.wait_for("Progressing", "False", "Unschedulable")["message"]
    assert "device class absent does not exist" in message and "DRA driver" in message

    (claim,) = job.children("ResourceClaim")
    site.cluster.delete("ResourceClaim", job.namespace, claim["metadata"]["name"])
    site.cluster.delete("Pod", job.namespace, "job-inference-0")
    job.until(lambda: job.children("ResourceClaim"))
