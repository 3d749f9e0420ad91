"""Kubernetes objects as plain dictionaries: their kinds, our labels, and how to read them."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rljob.api.manifest import GROUP, VERSION

Object = dict[str, Any]

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
"""Says whose a child is. A name would not: it can be applied again."""
ROLE_LABEL = f"{GROUP}/role"
ATTEMPT_LABEL = f"{GROUP}/attempt"
REVISION = f"{GROUP}/revision"
RESTARTS = f"{GROUP}/restarts"
DISRUPTIONS = f"{GROUP}/setbacks"
FIRST_STEP = f"{GROUP}/first-step"
LAYOUT = f"{GROUP}/layout"
"""The fields of `trainer` that an attempt's pods were made for, as JSON."""


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


WATCHED = {
    "RLJob": Kind(f"{GROUP}/{VERSION}", "rljobs"),
    "StatefulSet": Kind("apps/v1", "statefulsets"),
    "Job": Kind("batch/v1", "jobs"),
    "Pod": Kind("v1", "pods"),
    "Service": Kind("v1", "services"),
    "ConfigMap": Kind("v1", "configmaps"),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
}
KINDS = WATCHED | {
    "Secret": Kind("v1", "secrets"),
    "PersistentVolumeClaim": Kind("v1", "persistentvolumeclaims"),
    "ResourceClaim": Kind("resource.k8s.io/v1", "resourceclaims"),
    "Event": Kind("v1", "events"),
    "Lease": Kind("coordination.k8s.io/v1", "leases"),
}


def dig(value: Any, *keys: str) -> Any:
    """A nested value, or None."""
    for key in keys:
        value = value.get(key) if value else None
    return value


def moment(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


class JobObject:
    """A child of an RLJob, as last seen."""

    def __init__(self, body: Object) -> None:
        self.body = body
        self.kind: str = body["kind"]
        self.metadata: Object = body["metadata"]
        self.status: Object = body.get("status") or {}
        self.name: str = self.metadata["name"]
        self.uid: str = self.metadata["uid"]
        self.role: str | None = dig(self.metadata, "labels", ROLE_LABEL)
        self.revision: str | None = dig(self.metadata, "annotations", REVISION)
        self.deleting = "deletionTimestamp" in self.metadata

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.metadata["creationTimestamp"])

    @property
    def attempt(self) -> int:
        return int(dig(self.metadata, "labels", ATTEMPT_LABEL) or 0)

    @property
    def layout(self) -> Object:
        return dict(json.loads(dig(self.metadata, "annotations", LAYOUT) or "{}"))

    def count(self, annotation: str) -> int:
        return int(dig(self.metadata, "annotations", annotation) or 0)

    def condition(self, kind: str) -> Object:
        return next((c for c in self.status.get("conditions", ()) if c["type"] == kind), {})

    def holds(self, kind: str) -> bool:
        return self.condition(kind).get("status") == "True"

    def since(self, kind: str) -> datetime:
        return moment(self.condition(kind).get("lastTransitionTime")) or self.created


class Pod(JobObject):
    @property
    def placed(self) -> bool:
        return bool(dig(self.body, "spec", "nodeName"))

    @property
    def ready(self) -> bool:
        return self.holds("Ready") and not self.deleting

    @property
    def over(self) -> bool:
        """Whether it holds nothing any more. After a forced deletion only finalizers keep it."""
        forced = self.metadata.get("deletionGracePeriodSeconds") == 0
        return forced or self.status.get("phase") in ("Succeeded", "Failed")

    @property
    def cut_off(self) -> bool:
        """The node controller takes Ready away, and leaves ContainersReady as it was."""
        gated = self.condition("Ready").get("reason") == "ReadinessGatesNotReady"
        return self.holds("ContainersReady") and not self.holds("Ready") and not gated

    @property
    def containers(self) -> list[Object]:
        return [
            *self.status.get("initContainerStatuses", ()),
            *self.status.get("containerStatuses", ()),
        ]

    def state(self, container: str, state: str) -> Object | None:
        """The details of a container that is `waiting`, `running` or `terminated`."""
        found = (dig(c, "state", state) for c in self.containers if c["name"] == container)
        return next(found, None)


def describe_exit(container: str, end: Object) -> str:
    """How a container ended. The kubelet puts the end of its log in `message`."""
    if end.get("reason") == "OOMKilled":
        return f"container {container} ran out of memory (OOMKilled): raise its memory limit"
    words = end.get("message", "").strip()[-1200:]
    return f"container {container} exited with code {end['exitCode']}" + (words and f": {words}")
