"""Where a run keeps its results, and the claims that its pods mount."""

import hashlib

from rljob.api.manifest import READER_IMAGE, READER_SECRETS, SWEEP_LABEL
from rljob.api.workload import CLAIM_SCHEME, claim_of
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Object

CACHE = "/cache"


def claim(job: ManagedJob) -> Object | None:
    """The run's own claim, which outlives the RLJob."""
    storage = job.spec.storage
    if storage.url or storage.claim_name:
        return None
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage.size}}}
    named = {"storageClassName": storage.storage_class_name} if storage.storage_class_name else {}
    result = job.child("PersistentVolumeClaim", job.run, spec=spec | named)
    del result["metadata"]["ownerReferences"]
    result["metadata"]["annotations"] = {
        READER_IMAGE: job.images.sidecar,
        READER_SECRETS: " ".join(job.config.image_pull_secrets),
    }
    if sweep := job.seen.labels.get(SWEEP_LABEL):
        result["metadata"]["labels"][SWEEP_LABEL] = sweep
    return result


def location(job: ManagedJob) -> str:
    """The run's folder, as the status shows it and `checkpoint.resumeFrom` takes it."""
    storage = job.spec.storage
    root = storage.url or CLAIM_SCHEME + (storage.claim_name or job.run)
    return f"{root.removesuffix('/')}/{job.run}"


class ClaimMounts:
    """The claims of one pod. Two volumes of one claim can hang a pod, so mounts share them."""

    def __init__(self, job: ManagedJob) -> None:
        self.mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}]
        self.environment: dict[str, str] = {}
        self._volumes: dict[str, Object] = {}
        if cache := job.spec.model.cache:
            self.mount(CLAIM_SCHEME + cache.claim_name, CACHE)
            self.environment["HF_HUB_CACHE"] = CACHE

    def mount(self, place: str | None, at: str, *, read_only: bool = False) -> None:
        if not place or (name := claim_of(place)) is None:
            return
        volume = "claim-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        source = self._volumes.setdefault(volume, {"claimName": name, "readOnly": True})
        source["readOnly"] &= read_only
        self.mounts.append({"name": volume, "mountPath": at, "readOnly": read_only})

    @property
    def volumes(self) -> list[Object]:
        return [{"name": name, "persistentVolumeClaim": of} for name, of in self._volumes.items()]
