"""One RLJob, parsed, with the names and credentials that follow from its identity."""

import hashlib
import hmac
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from rljob.api.base import ADMITTED
from rljob.api.spec import Spec
from rljob.api.status import Condition, Images, Status
from rljob_operator.config import OperatorConfig
from rljob_operator.objects import JOB_LABEL, KINDS, ROLE_LABEL, UID_LABEL, WATCHED, Object


@dataclass(frozen=True)
class ManagedJob:
    name: str
    namespace: str
    uid: str
    generation: int
    own_labels: dict[str, str]
    spec: Spec
    status: Status
    config: OperatorConfig
    key: bytes = field(repr=False)

    @classmethod
    def parse(cls, body: Object, config: OperatorConfig, key: bytes) -> Self:
        metadata = body["metadata"]
        return cls(
            metadata["name"],
            metadata["namespace"],
            metadata["uid"],
            metadata["generation"],
            metadata.get("labels", {}),
            # During an upgrade the CRD gains its new fields before this process is replaced.
            Spec.model_validate(body["spec"], extra="ignore", context=ADMITTED),
            Status.model_validate(body.get("status", {})),
            config,
            key,
        )

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @cached_property
    def given(self) -> Object:
        """The spec without its defaults, of which a later release may have more."""
        return self.spec.model_dump(mode="json", exclude_defaults=True)

    @property
    def run(self) -> str:
        """Names the run's claim and folder."""
        return f"{self.name}-{self.uid[:8]}"

    @cached_property
    def secret(self) -> str:
        """The operator cannot read Secrets, so the name itself vouches for the content."""
        return f"{self.name}-tokens-{self.token('name')[:10]}"

    def token(self, purpose: str) -> str:
        return hmac.new(self.key, f"{self.uid}/{purpose}".encode(), hashlib.sha256).hexdigest()

    @property
    def images(self) -> Images:
        defaults = self.config.images
        vllm = defaults.vllm if self.spec.inference.gpus else defaults.vllm_cpu
        return self.status.images or Images(
            sidecar=defaults.operator, trainer=defaults.trainer, vllm=vllm
        )

    def condition(self, kind: str) -> Condition | None:
        return next((c for c in self.status.conditions if c.type == kind), None)

    def labels(self, role: str | None = None) -> dict[str, str]:
        return {JOB_LABEL: self.name, UID_LABEL: self.uid} | ({ROLE_LABEL: role} if role else {})

    @property
    def reference(self) -> Object:
        version = WATCHED["RLJob"].api_version
        return {"apiVersion": version, "kind": "RLJob", "name": self.name, "uid": self.uid}

    def child(self, kind: str, name: str, role: str | None = None, **content: object) -> Object:
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels(role) | {"app.kubernetes.io/managed-by": "rljob"},
            "ownerReferences": [self.reference | {"controller": True}],
        }
        version = KINDS[kind].api_version
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}
