"""The newest known state of every RLJob and child, from watches, reads and our own writes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from rljob_operator.objects import UID_LABEL, JobObject, Object, Pod, dig

METADATA = (
    *("name", "namespace", "uid", "resourceVersion", "generation", "labels", "annotations"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds", "ownerReferences"),
)
SPEC = {"Pod": ("nodeName",), "StatefulSet": ("replicas",), "Job": ()}
"""Of these kinds only so much is kept. Pod templates would be most of the operator's memory."""
TOMBSTONES = 10_000


def version(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


def owner(body: Object) -> str:
    """The UID of the RLJob that this is, or belongs to."""
    metadata = body["metadata"]
    return str(metadata["uid"] if body["kind"] == "RLJob" else dig(metadata, "labels", UID_LABEL))


class Cache:
    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self._families: dict[str, dict[str, Object]] = {}
        self._deleted: OrderedDict[str, int] = OrderedDict()
        self.deleted_leader: dict[str, Pod] = {}
        self.evicted_replica: dict[str, Pod] = {}

    def job(self, uid: str) -> Object | None:
        return self._families.get(uid, {}).get(uid)

    def children(self, uid: str) -> list[JobObject]:
        bodies = (body for key, body in self._families.get(uid, {}).items() if key != uid)
        return [Pod(b) if b["kind"] == "Pod" else JobObject(b) for b in bodies if self._is_kin(b)]

    def _is_kin(self, body: Object) -> bool:
        """Anyone can copy a label, so it counts only in the job's own namespace."""
        job = self.job(owner(body))
        return job is not None and job["metadata"]["namespace"] == body["metadata"]["namespace"]

    def bodies(self, kind: str, uid: str | None = None) -> list[Object]:
        families = [self._families.get(uid, {})] if uid else self._families.values()
        return [body for family in families for body in family.values() if body["kind"] == kind]

    def knows(self, body: Object) -> bool:
        """Whether this version of the object, or something later, has been seen."""
        uid = body["metadata"]["uid"]
        known = self._families.get(owner(body), {}).get(uid)
        return version(body) <= (version(known) if known else self._deleted.get(uid, 0))

    def store(self, body: Object, *, quietly: bool = False) -> None:
        if not self.knows(body):
            self._families.setdefault(owner(body), {})[body["metadata"]["uid"]] = _slim(body)
            if not quietly:
                self._changed(owner(body))

    def remove(self, body: Object) -> None:
        key, uid = owner(body), body["metadata"]["uid"]
        self._deleted[uid] = max(version(body), self._deleted.get(uid, 0))
        if len(self._deleted) > TOMBSTONES:
            self._deleted.popitem(last=False)
        family = self._families.get(key, {})
        known = family.pop(uid, None)
        if key not in family:
            self.deleted_leader.pop(key, None)
            self.evicted_replica.pop(key, None)
        elif body["kind"] == "Pod" and self._is_kin(body):
            self._remember(key, Pod(_slim(body)))
        if not family:
            self._families.pop(key, None)
        if known:
            self._changed(key)

    def _remember(self, key: str, pod: Pod) -> None:
        before = self.deleted_leader.get(key)
        if pod.role == "trainer" and (not before or before.attempt <= pod.attempt):
            self.deleted_leader[key] = pod
        elif pod.role == "inference" and pod.status.get("reason"):
            self.evicted_replica[key] = pod
        self._changed(key)


def vanished(known: Iterable[Object], listed: list[Object], as_of: int) -> list[Object]:
    """Those of `known` that a listing lacks, and that are not simply newer than it."""
    uids = {body["metadata"]["uid"] for body in listed}
    return [b for b in known if b["metadata"]["uid"] not in uids and version(b) <= as_of]


def _slim(body: Object) -> Object:
    kind = body["kind"]
    metadata = {key: body["metadata"][key] for key in METADATA if key in body["metadata"]}
    if kind == "RLJob":
        metadata.pop("annotations", None)  # kubectl keeps a copy of the manifest there
    elif kind == "StatefulSet":
        metadata.setdefault("annotations", {})
    result = {key: body[key] for key in ("kind", "spec", "data", "status") if key in body}
    if kind in SPEC:
        result["spec"] = {key: dig(body, "spec", key) for key in SPEC[kind]}
    return result | {"metadata": metadata}
