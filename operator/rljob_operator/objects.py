"""The objects that the operator works with: their kinds, our labels, and typed access to them."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, convert

from rljob.api.manifest import CREATED_BY, GROUP, SUBMITTED_BY, VERSION
from rljob.api.wire import Report
from rljob_operator.kube.cache import Cache
from rljob_operator.kube.client import Kind, ObjectRef

Object = dict[str, Any]

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
"""Says whose a child is. A name would not: it can be applied again."""
ROLE_LABEL = f"{GROUP}/role"
ATTEMPT_LABEL = f"{GROUP}/attempt"
REVISION = f"{GROUP}/revision"
RESTARTS = f"{GROUP}/restarts"
DISRUPTIONS = f"{GROUP}/setbacks"  # as running jobs have it
FIRST_STEP = f"{GROUP}/first-step"
LAYOUT = f"{GROUP}/layout"
"""The fields of `trainer` that an attempt's pods were made for, as JSON."""
POD_GROUP = "scheduling.k8s.io/group-name"
"""The annotation that makes a pod a member of a PodGroup."""
SERVERS = ("inference", "teacher")
"""The roles whose pods run vLLM."""


def without_roles(*roles: str) -> Object:
    """The part of a label selector that leaves out the pods of these roles."""
    return {"matchExpressions": [{"key": ROLE_LABEL, "operator": "NotIn", "values": list(roles)}]}


NO_SANDBOX = without_roles("sandbox")

KUEUE = "kueue.x-k8s.io"
OPTIONAL = {
    "Workload": Kind(f"{KUEUE}/v1beta2", "workloads", UID_LABEL),
    "PodGroup": Kind("scheduling.volcano.sh/v1beta1", "podgroups", UID_LABEL),
}
"""The kinds that a cluster may lack. Each is watched if it is served when the operator starts."""
WATCHED = OPTIONAL | {
    "RLJob": Kind(f"{GROUP}/{VERSION}", "rljobs"),
    "StatefulSet": Kind("apps/v1", "statefulsets", UID_LABEL),
    "Deployment": Kind("apps/v1", "deployments", UID_LABEL),
    "Job": Kind("batch/v1", "jobs", UID_LABEL),
    "Pod": Kind("v1", "pods", UID_LABEL),
    "Service": Kind("v1", "services", UID_LABEL),
    "ConfigMap": Kind("v1", "configmaps", UID_LABEL),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies", UID_LABEL),
    "ResourceQuota": Kind("v1", "resourcequotas"),
}
KINDS = WATCHED | {
    "Secret": Kind("v1", "secrets"),
    "PersistentVolumeClaim": Kind("v1", "persistentvolumeclaims"),
    "ResourceClaim": Kind("resource.k8s.io/v1", "resourceclaims"),
    "Event": Kind("v1", "events"),
    "Lease": Kind("coordination.k8s.io/v1", "leases"),
    "PriorityClass": Kind("scheduling.k8s.io/v1", "priorityclasses"),
    "LocalQueue": Kind(f"{KUEUE}/v1beta2", "localqueues"),
    "ResourceFlavor": Kind(f"{KUEUE}/v1beta2", "resourceflavors"),
    "WorkloadPriorityClass": Kind(f"{KUEUE}/v1beta2", "workloadpriorityclasses"),
}


def dig(value: Any, *keys: str) -> Any:
    """A nested value, or None."""
    for key in keys:
        value = value.get(key) if value else None
    return value


class ObjectCondition(Struct, rename="camel"):
    """One of `status.conditions`. An absent one has empty fields."""

    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    observed_generation: int = 0
    last_transition_time: datetime | None = None


class Terminated(Struct, rename="camel"):
    """How a container ended. `message` is its termination message, or the end of its log."""

    exit_code: int
    reason: str = ""
    message: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def report(self) -> Report | None:
        try:
            return Report.model_validate_json(self.message)
        except ValueError:
            return None

    def describe(self, container: str, log: str | None = None) -> str:
        if self.reason == "OOMKilled":
            return f"container {container} ran out of memory (OOMKilled): raise its memory limit"
        log = (self.message if log is None else log).strip()[-1200:]
        return f"container {container} exited with code {self.exit_code}" + (log and f": {log}")


class ContainerStatus:
    """One container of a pod."""

    def __init__(self, body: Object) -> None:
        state = body.get("state", {})
        waiting = state.get("waiting", {})
        self.name: str = body["name"]
        self.image: str = body.get("image", "")
        self.ready: bool = body.get("ready", False)
        self.restarts: int = body.get("restartCount", 0)
        self.running = "running" in state
        self.waiting_reason: str = waiting.get("reason", "")
        self.waiting_message: str = waiting.get("message", "")
        self.terminated = _terminated(state)
        self.last_terminated = self.terminated or _terminated(body.get("lastState", {}))


def _terminated(state: Object) -> Terminated | None:
    return convert(state["terminated"], Terminated) if "terminated" in state else None


def _without_template(spec: Object) -> Object:
    return {key: spec[key] for key in spec if key != "template"}


class JobObject(ObjectRef):
    """An RLJob or one of its children, as last seen."""

    def __init__(self, body: Object) -> None:
        kind, meta = body["kind"], body["metadata"]
        self.labels: dict[str, str] = meta.get("labels", {})
        owner = meta["uid"] if kind == "RLJob" else self.labels.get(UID_LABEL, "")
        if kind == "ResourceQuota":
            owner = _quotas_of(meta["namespace"])
        version = int(meta["resourceVersion"])
        super().__init__(kind, meta["namespace"], meta["name"], meta["uid"], owner, version)
        self.generation: int = meta.get("generation", 0)
        self.created = datetime.fromisoformat(meta["creationTimestamp"])
        self.deleting: datetime | None = convert(meta.get("deletionTimestamp"), datetime | None)
        # Templates, and kubectl's copy of the manifest, would be most of the operator's memory.
        self.annotations: dict[str, str] = meta.get("annotations", {})
        if kind == "RLJob":
            kept = self.annotations.keys() & {CREATED_BY, SUBMITTED_BY}
            self.annotations = {key: self.annotations[key] for key in kept}
        spec = {} if kind == "Pod" else body.get("spec", {})
        self.spec = _without_template(spec)
        if kind == "Workload":
            self.spec["podSets"] = list(map(_without_template, spec.get("podSets", ())))
        self.data: dict[str, str] = body.get("data", {})
        self.status: Object = body.get("status") or {}
        self.role = self.labels.get(ROLE_LABEL)
        self.revision = self.annotations.get(REVISION)
        of_pods = dig(spec, "template", "metadata", "annotations") or self.annotations
        self.pod_group: str | None = of_pods.get(POD_GROUP)
        self.service_account: str | None = dig(spec, "template", "spec", "serviceAccountName")

    @property
    def reference(self) -> Object:
        version = KINDS[self.kind].api_version
        return {"apiVersion": version, "kind": self.kind, "name": self.name, "uid": self.uid}

    @property
    def attempt(self) -> int:
        return int(self.labels.get(ATTEMPT_LABEL) or 0)

    @property
    def layout(self) -> Object:
        return dict(json.loads(self.annotations.get(LAYOUT) or "{}"))

    @property
    def worker_count(self) -> int:
        """How many workers this object's attempt has, beside its leader."""
        return int(self.layout.get("replicas", 1)) - 1

    def count(self, annotation: str) -> int:
        return int(self.annotations.get(annotation) or 0)

    def condition(self, kind: str) -> ObjectCondition:
        found = (each for each in self.status.get("conditions", ()) if each["type"] == kind)
        return convert(next(found, {"type": kind}), ObjectCondition)

    def holds(self, condition: str) -> bool:
        return self.condition(condition).status == "True"

    def since(self, condition: str) -> datetime:
        return self.condition(condition).last_transition_time or self.created


class Pod(JobObject):
    """A replica's, teacher's, leader's, worker's or sandbox's pod, as last seen."""

    def __init__(self, body: Object) -> None:
        super().__init__(body)
        status = self.status
        self.phase: str = status.get("phase", "")
        self.reason: str = status.get("reason", "")
        self.message: str = status.get("message", "")
        self.ip: str = status.get("podIP", "")
        self.grace_seconds: int | None = body["metadata"].get("deletionGracePeriodSeconds")
        self.orphaned = not body["metadata"].get("ownerReferences")
        self.placed = bool(body.get("spec", {}).get("nodeName"))
        self.devices: list[tuple[str, str]] = [
            (name, count)
            for container in body.get("spec", {}).get("containers", ())
            for name, count in (dig(container, "resources", "limits") or {}).items()
            if "/" in name
        ]
        """The extended resources that its containers take, such as GPUs."""
        self.ready = self.holds("Ready") and not self.deleting
        # It holds nothing any more. After a forced deletion only finalizers keep it.
        self.over = self.grace_seconds == 0 or self.phase in ("Succeeded", "Failed")
        containers = *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())
        self.containers = list(map(ContainerStatus, containers))
        self.trainer = next((each for each in self.containers if each.name == "trainer"), None)
        self.trainer_end = self.trainer.terminated if self.trainer else None

    @property
    def node_lost(self) -> bool:
        """Whether the node controller has taken Ready away, which leaves ContainersReady."""
        gated = self.condition("Ready").reason == "ReadinessGatesNotReady"
        return self.holds("ContainersReady") and not self.holds("Ready") and not gated


def _quotas_of(namespace: str) -> str:
    """What the cache has as their owner."""
    return f"quotas/{namespace}"


def parse(body: Object) -> JobObject:
    return Pod(body) if body["kind"] == "Pod" else JobObject(body)


class JobCache(Cache[JobObject]):
    """The cache, which also keeps each job's last deleted leader and last evicted replica."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        super().__init__(parse, changed)
        self.deleted: dict[str, dict[str, Pod]] = {}
        self.vacated: dict[str, datetime] = {}
        """For each job, when one of its pods last went."""
        self.freed: datetime | None = None
        """When a job that has ended, or is suspended, last left a node."""

    def quotas(self, namespace: str) -> list[JobObject]:
        return list(self._families.get(_quotas_of(namespace), {}).values())

    def remove(self, gone: ObjectRef) -> None:
        super().remove(gone)
        job = self.owner(gone.owner)
        stopped = not job or job.spec.get("suspend") or "completionTime" in job.status
        if stopped and isinstance(gone, Pod) and gone.placed:
            self.freed = datetime.now(UTC)
        if not job:
            self.deleted.pop(gone.owner, None)
            self.vacated.pop(gone.owner, None)
        elif isinstance(gone, Pod) and self.is_child(gone):
            self.vacated[gone.owner] = datetime.now(UTC)
            pods = self.deleted.get(gone.owner, {})
            newest = gone.role == "trainer" and gone.attempt >= pods.get("trainer", gone).attempt
            if newest or (gone.role in SERVERS and gone.reason):
                self.deleted[gone.owner] = pods | {str(gone.role): gone}
            self.changed(gone.owner)
