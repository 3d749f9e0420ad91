"""A job on its way to the cluster, together with the archive of its code."""

import base64
from dataclasses import dataclass
from typing import Self

from rljob.api.manifest import ARCHIVE, GROUP
from rljob.cli.cluster.kubectl import Cluster, ClusterJob, Object
from rljob.core.errors import ClassifiedError, JobError, Reason

APPLY = ("apply", "--filename=-", "--output=json")
CREATE = ("create", "--save-config", *APPLY[1:])
# A client-side apply would also copy the archive into an annotation, which holds only 256 KiB.
SHIP = (*APPLY, "--server-side", "--force-conflicts", "--field-manager=rljob")
DRY_RUN = "--dry-run=server"


class NameTaken(JobError):
    """An RLJob that was to be created exists."""

    def __init__(self, name: str) -> None:
        message = f"there is an RLJob {name} already. Choose another --name"
        super().__init__(Reason.INVALID_JOB, message)


def apply_others(cluster: Cluster, others: list[Object], *, dry_run: bool = False) -> None:
    """Apply the objects that a manifest has beside its job."""
    if others:
        body = {"apiVersion": "v1", "kind": "List", "items": others}
        cluster.call(*APPLY, *[DRY_RUN] * dry_run, body=body)


@dataclass(frozen=True)
class Submission:
    """An RLJob's body, and the ConfigMap that is shipped with it, if any."""

    body: Object
    config_map: Object | None = None
    only_new: bool = False
    """Whether a job of its name raises `NameTaken`, and is not edited."""

    @classmethod
    def with_code(cls, body: Object, archive: bytes, digest: str) -> Self:
        """A job whose code is a gzipped tar archive. `digest` is as `archive.pack` makes it."""
        job = body["metadata"]["name"]
        name = f"{job}-code-{digest}"
        config_map = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "labels": {f"{GROUP}/job": job}},
            "immutable": True,
            "binaryData": {ARCHIVE: base64.b64encode(archive).decode()},
        }
        code = (body["spec"].get("code") or {}) | {"configMap": name}
        return cls(body | {"spec": body["spec"] | {"code": code}}, config_map)

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    def check(self, cluster: Cluster) -> None:
        """Raise what `apply` would, and write nothing."""
        self._send(cluster, DRY_RUN)
        if self.config_map:
            cluster.call(*SHIP, DRY_RUN, body=self.config_map)

    def apply(self, cluster: Cluster) -> ClusterJob:
        """Apply the job and then its archive, which so has an owner and is never left behind."""
        job = ClusterJob(self._send(cluster))
        if self.config_map:
            metadata = self.config_map["metadata"] | {"ownerReferences": [job.reference]}
            cluster.call(*SHIP, body=self.config_map | {"metadata": metadata})
        return job

    def _send(self, cluster: Cluster, *flags: str) -> Object:
        try:
            return cluster.call(*(CREATE if self.only_new else APPLY), *flags, body=self.body)
        except ClassifiedError as error:
            if self.only_new and f'"{self.name}" already exists' in error.message:
                raise NameTaken(self.name) from None
            raise
