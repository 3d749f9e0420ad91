"""The room that full weights need in the storage and on the trainer's own disk. It blocks."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob.api.spec import Spec
from rljob.api.workload import bytes_in, claim_of
from rljob.core.errors import JobError, Reason
from rljob.core.text import size
from rljob.models.parameters import count_parameters
from rljob.store import layout
from rljob.store.backends import Backend, DiskBackend

STATE_BYTES = 12
"""Of each parameter in a checkpoint: its float32 master, and Adam's two moments."""
PINNED = 3
"""The steps that evaluations can hold: one that runs, and two that wait."""
CLAIM_MARGIN = 1.1
"""A claim's file system keeps some of it for itself."""
EPHEMERAL = "ephemeral-storage"


@dataclass(frozen=True)
class Room:
    """The bytes that a job with full weights needs, and the checks that it has them."""

    spec: Spec
    parameters: int

    @classmethod
    def of(cls, spec: Spec, commit: str | None) -> Self:
        return cls(spec, count_parameters(spec.model, commit))

    @property
    def model(self) -> int:
        return self.parameters * (4 if self.spec.model.dtype == "float32" else 2)

    @property
    def checkpoint(self) -> int:
        return self.model + STATE_BYTES * self.parameters

    @property
    def checkpoints(self) -> int:
        """The most in the storage at once: those kept, the best, the pinned and one on its way."""
        spec, every = self.spec, self.spec.checkpoint.every_steps
        due = math.ceil(spec.training.steps / every)
        due += math.ceil(spec.warm_start.steps / every) if spec.warm_start else 0
        due += spec.training.steps // spec.evaluation.every_steps if spec.evaluation else 0
        return min(due, spec.checkpoint.keep + bool(spec.evaluation) + self._pinned) + 1

    @property
    def storage(self) -> int:
        return self.checkpoints * self.checkpoint + self.model

    @property
    def versions(self) -> int:
        """The newest, the next, their patches, a slow replica's, the noisy one and the pinned."""
        return 4 + self.spec.sync.verify + self._pinned

    @property
    def trainer(self) -> int:
        """A restored checkpoint is smaller than one that is written, and is gone by then."""
        return self.versions * self.model + self.checkpoint

    def check_manifest(self) -> None:
        """Raise a JobError if the job asks a cluster for too little."""
        storage = self.spec.storage
        if not (storage.url or storage.claim_name) and bytes_in(storage.size) < self._claim:
            remedy = f"Set storage.size to {_quantity(self._claim)}, or lower checkpoint.keep"
            raise _refusal(self._in_storage, f"storage.size is {storage.size}", remedy)
        self._check_limit()

    def check_disks(self, storage: Backend, location: str, scratch: Path) -> None:
        """Raise a JobError if too little is free. `location` is how the status names `storage`."""
        self._check_limit()
        if isinstance(storage, DiskBackend):
            disk = next(path for path in (storage.root, *storage.root.parents) if path.exists())
            room = shutil.disk_usage(disk).free + _held(storage.root)
            need, remedy = self._in_storage, self._storage_remedy(location)
            if shared := disk.stat().st_dev == scratch.stat().st_dev:
                need += f", and on the same disk {self._on_trainer}"
            if room < self.storage + shared * self.trainer:
                raise _refusal(need, f"{location} has room for {size(room)}", remedy)
        if (free := shutil.disk_usage(scratch).free) < self.trainer:
            remedy = (
                f"Set trainer.resources.requests.{EPHEMERAL} to {_quantity(self.trainer)}, or "
                "point TMPDIR at a larger disk"
            )
            raise _refusal(self._on_trainer, f"{scratch} has {size(free)} free", remedy)

    def _check_limit(self) -> None:
        limit = self.spec.trainer.resources.limits.get(EPHEMERAL)
        if limit is not None and bytes_in(limit) < self.trainer:
            fault = f"trainer.resources.limits.{EPHEMERAL} is {limit}"
            remedy = (
                f"Raise it to {_quantity(self.trainer)}, and by the base model if it is downloaded"
            )
            raise _refusal(self._on_trainer, fault, remedy)

    @property
    def _pinned(self) -> int:
        if not (evaluation := self.spec.evaluation):
            return 0
        return min(math.ceil(self.spec.training.steps / evaluation.every_steps), PINNED)

    @property
    def _claim(self) -> float:
        return CLAIM_MARGIN * self.storage

    @property
    def _in_storage(self) -> str:
        return (
            f"{size(self.storage)} of storage for the result and {self.checkpoints} checkpoints "
            f"of {size(self.checkpoint)}"
        )

    @property
    def _on_trainer(self) -> str:
        return (
            f"{size(self.trainer)} of the trainer's own disk for a checkpoint and {self.versions} "
            f"versions of {size(self.model)}"
        )

    def _storage_remedy(self, location: str) -> str:
        if not claim_of(location):
            return "Choose another --output, make room, or lower checkpoint.keep"
        if self.spec.storage.claim_name:
            return "Enlarge the claim of storage.claimName, or lower checkpoint.keep"
        return f"Set storage.size to {_quantity(self._claim)}, or lower checkpoint.keep"


def _held(run: Path) -> int:
    """The bytes of the checkpoints, drafts and result that a run's folder has already."""
    parts = (layout.CHECKPOINTS, layout.DRAFTS, layout.MODEL)
    return sum(_size(file) for part in parts for file in (run / part).rglob("*"))


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # an earlier attempt still runs, and has pruned it
        return 0


def _quantity(count: float) -> str:
    return f"{math.ceil(count / 2**30)}Gi"


def _refusal(need: str, fault: str, remedy: str) -> JobError:
    return JobError(Reason.DISK_TOO_SMALL, f"full weights need {need}, but {fault}. {remedy}")
