"""Checks what a job starts from: `lora.initFrom` and `checkpoint.resumeFrom`."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rljob.api.base import ADMITTED
from rljob.api.spec import Spec
from rljob.api.training import Checkpoint
from rljob.api.workload import claim_of
from rljob.cli.checks.report import say, skip
from rljob.cli.cluster.kubectl import Cluster, ClusterJob
from rljob.core.errors import JobError, Reason, TransientError, Unreadable
from rljob.learner.weights.stored import PLACES, StoredAdapter, read_init_from
from rljob.store.identity import check_continues


@dataclass
class Origins:
    spec: Spec
    folder: Path
    """The manifest's."""
    here: bool
    """Whether the job may run on this computer, and so should find its files here."""
    adapter: StoredAdapter | None = None
    """That of `lora.initFrom`, once it has been read whole."""

    def check(self) -> bool:
        """Raise what a start would, and return whether all could be checked."""
        init_from, resume_from = self.spec.lora.init_from, self.spec.checkpoint.resume_from
        if init_from and _is_relative(init_from) and (self.folder / init_from).is_dir():
            problem = f"{init_from} is a folder beside the manifest, but {PLACES}"
            raise JobError(Reason.INVALID_LORA, problem)
        if resume_from and _is_relative(resume_from) and not self.here:
            problem = f"checkpoint.resumeFrom: a pod has no relative path such as {resume_from}"
            raise JobError(Reason.INVALID_RESUME, f"{problem}. Use a run's status.output.location")
        return all(
            [
                self._try("lora.initFrom", init_from, self._read_adapter),
                self._try("checkpoint.resumeFrom", resume_from, self._read_checkpoint),
            ]
        )

    def _read_adapter(self) -> None:
        stored = read_init_from(self.spec.lora, weights=self.here)
        if stored and (doubt := stored.other_base(self.spec.model.name)):
            say(f"warning: {doubt}")
        self.adapter = stored if self.here else None

    def _read_checkpoint(self) -> None:
        from rljob.store.resume import check_resume

        check_resume(self.spec)

    def _try(self, field: str, location: str | None, read: Callable[[], None]) -> bool:
        if not location:
            return True
        if claim_of(location):
            why = "only the cluster can read a claim"
        else:
            try:
                read()
                return True
            except ModuleNotFoundError as error:
                why = f"{error.name} is not installed. Install rljob with its `trainer` extra"
            except (TransientError, Unreadable) as error:
                if isinstance(error, Unreadable) and self.here and not self._only_in_pods(location):
                    raise
                why = f"this computer cannot read it ({error.message})"
        skip(field, why)
        return False

    def _only_in_pods(self, location: str) -> bool:
        """Whether the job's pods have a volume, an image or a Secret that could give it."""
        spec = self.spec
        templates = json.dumps([spec.pod_template, spec.trainer.pod_template])
        if location.startswith("/"):
            return bool(spec.trainer.image or "volumeMounts" in templates)
        secret = any(variable.name not in os.environ for variable in spec.env)
        return secret or any(word in templates for word in ('"env', "serviceAccount"))


def check_origins(spec: Spec, folder: Path, cluster: Cluster) -> None:
    """Check a job that is for `cluster`, where the run that it continues may still be a job."""
    location = (spec.checkpoint.resume_from or "").rstrip("/")
    for job in map(ClusterJob, cluster.select("rljobs") if location else ()):
        status = job.status
        if status.checkpoint and status.output and status.output.location == location:
            parent = Spec.model_validate(job.body["spec"], extra="ignore", context=ADMITTED)
            check_continues(spec, parent, status.checkpoint.step)
            spec = spec.model_copy(update={"checkpoint": Checkpoint()})
    Origins(spec, folder, here=False).check()


def _is_relative(location: str) -> bool:
    return "://" not in location and not location.startswith("/")
