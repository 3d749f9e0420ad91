"""The newest known state of every watched object, from watches, reads and our own writes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from rljob_operator.kube.client import Object, ObjectRef

T = TypeVar("T", bound=ObjectRef)
TOMBSTONES = 10_000


class Cache(Generic[T]):
    """Keeps objects by owner, and calls `changed` with the owner's UID when one changes."""

    def __init__(self, parse: Callable[[Object], T], changed: Callable[[str], None]) -> None:
        self.parse, self.changed = parse, changed
        self._families: dict[str, dict[str, T]] = {}
        self._deleted: OrderedDict[str, int] = OrderedDict()

    @property
    def owners(self) -> list[T]:
        return [family[uid] for uid, family in self._families.items() if uid in family]

    def owner(self, uid: str) -> T | None:
        return self._families.get(uid, {}).get(uid)

    def children(self, uid: str) -> list[T]:
        return list(filter(self.is_child, self._families.get(uid, {}).values()))

    def is_child(self, ref: ObjectRef) -> bool:
        """Whether its owner is known and in the same namespace, for anyone can copy a label."""
        owner = self.owner(ref.owner)
        return owner is not None and owner is not ref and owner.namespace == ref.namespace

    def knows(self, ref: ObjectRef) -> bool:
        """Whether this version of the object, or something later, has been seen."""
        known = self._families.get(ref.owner, {}).get(ref.uid)
        return ref.version <= (known.version if known else self._deleted.get(ref.uid, 0))

    def missing(self, kind: str, listed: list[Object], as_of: int, owner: str = "") -> list[T]:
        """The known objects that a listing lacks, and that are not simply newer than it."""
        uids = {body["metadata"]["uid"] for body in listed}
        families = [self._families.get(owner, {})] if owner else self._families.values()
        known = (each for family in families for each in family.values() if each.kind == kind)
        return [each for each in known if each.uid not in uids and each.version <= as_of]

    def store(self, body: Object, *, quietly: bool = False) -> None:
        if not self.knows(new := self.parse(body)):
            self._families.setdefault(new.owner, {})[new.uid] = new
            if not quietly:
                self.changed(new.owner)

    def remove(self, gone: ObjectRef) -> None:
        """Drops the object. A tombstone stays, so that late news cannot bring it back."""
        self._deleted[gone.uid] = max(gone.version, self._deleted.get(gone.uid, 0))
        if len(self._deleted) > TOMBSTONES:
            self._deleted.popitem(last=False)
        family = self._families.get(gone.owner, {})
        if family.pop(gone.uid, None):
            self.changed(gone.owner)
        if not family:
            self._families.pop(gone.owner, None)
