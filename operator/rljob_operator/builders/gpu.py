"""How pods get their GPUs: from the device plugin, or through one claim that they share."""

from rljob.api.workload import Inference, Trainer
from rljob_operator.job import Job
from rljob_operator.objects import UID_LABEL, Object

RESOURCE = "nvidia.com/gpu"
REQUEST = "gpu"


def claim_name(job: Job) -> str | None:
    shared = job.spec.shared_gpu
    return f"{job.run}-gpu" if shared and shared.mode == "DRA" else None


def claim(job: Job) -> Object | None:
    """It holds a device only while a pod uses it, so it can stay as long as the RLJob."""
    shared, name = job.spec.shared_gpu, claim_name(job)
    if not shared or not name:
        return None
    request = {"name": REQUEST, "exactly": {"deviceClassName": shared.device_class_name}}
    return job.child("ResourceClaim", name, spec={"devices": {"requests": [request]}})


def sharing(job: Job) -> Object:
    """The part of a pod's spec that brings it to the GPU of the job's other pods."""
    if name := claim_name(job):
        return {"resourceClaims": [{"name": REQUEST, "resourceClaimName": name}]}
    if not job.spec.shared_gpu:
        return {}
    together = {
        "labelSelector": {"matchLabels": {UID_LABEL: job.uid}},
        "topologyKey": "kubernetes.io/hostname",
    }
    return {
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}}
    }


def resources(job: Job, side: Inference | Trainer) -> Object:
    """Of the container that computes."""
    result = side.resources.to_dict()
    if claim_name(job):
        result["claims"] = [{"name": REQUEST}]
    # A limit such as nvidia.com/mig-3g.40gb or nvidia.com/gpu.shared names the GPU itself.
    elif side.gpus and not any(name.startswith("nvidia.com/") for name in result["limits"]):
        result["limits"][RESOURCE] = side.gpus
    return result
