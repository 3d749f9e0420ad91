"""The whole status, with the parts that the operator adds."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from rljob.api.base import Message
from rljob.api.status.progress import Progress

Phase = Literal["Pending", "Starting", "Running", "Suspended", "Succeeded", "Failed"]


class Condition(Message):
    type: str
    """Scheduled, Ready, Progressing, SettingsApplied, Suspended, Complete or Failed."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, for people."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation of the spec that it describes."""


class Images(Message):
    sidecar: str
    """The sidecar's image."""
    trainer: str
    """The trainer's image, unless `trainer.image` is set."""
    vllm: str
    """vLLM's image, unless `inference.image` is set."""
    teacher: str | None = None
    """vLLM's image for a teacher that the job runs, unless `teacher.image` is set."""


class ChatStatus(Message):
    url: str
    """The base URL of the OpenAI API. Its models are `policy` and `base`."""
    secret_name: str
    """The Secret whose key `chat` is the API key."""


class EditStatus(Message):
    proven: str
    """A digest of the live fields with which the last step was made."""
    restarts: int = 0
    """The restarts until that step. Those that a failed edit caused are taken back."""
    untried: bool = False
    """Whether those fields have been edited since."""
    failed_attempt: int = 0
    """The attempt that an edit ended, if one has since."""
    failed_generation: int = 0
    """The generation of the spec that cannot run."""


class EvictionStatus(Message):
    name: str
    """The pod of a replica or teacher, or `trainer` for any of the trainer's."""
    count: int
    """Its evictions in a row."""
    last: str
    """The UID of the pod that was last evicted, or the trainer's attempt."""
    step: int
    """The steps done by then: for the trainer, those that a checkpoint had."""
    revision: str
    """A digest of that pod's live fields. An edit of them starts a new count."""


class AutoscaleStatus(Message):
    replicas: int
    """The replicas that the job asks for."""
    spec_replicas: int
    """`spec.inference.replicas` when last seen. An edit of it takes effect at once."""
    reason: str | None = None
    """The last decision: `ScaledUp` or `ScaledDown`."""
    message: str | None = None
    """The evidence for it."""
    last_scale_time: datetime | None = None
    """When it was made."""
    note: str | None = None
    """Why the job does not grow now, if the learner waits for inference or replicas are missing."""
    spare_since: datetime | None = None
    """Since when fewer replicas would have done."""
    regrowths: int = 0
    """How often it has grown right after shrinking. Each time doubles the wait before a shrink."""


class Usage(Message):
    gpu_hours: float = 0
    """The GPU hours until `time`, over all attempts."""
    gpu_seconds: int = 0
    """The same, without rounding."""
    gpus: int = 0
    """The GPUs that the run has held since `time`. At 0, the figures are up to date."""
    time: datetime
    """When they were counted."""

    def plus(self, gpu_seconds: int, gpus: int, time: datetime) -> Self:
        total = self.gpu_seconds + gpu_seconds
        return type(self)(gpu_hours=round(total / 3600, 2), gpu_seconds=total, gpus=gpus, time=time)

    def until(self, now: datetime, then: int = 0) -> Self:
        """The usage if the run has kept its GPUs until `now`, and `then` holds that many."""
        now = max(now.replace(microsecond=0), self.time)
        return self.plus(self.gpus * int((now - self.time).total_seconds()), then, now)


class ReleaseStatus(Message):
    count: int
    """How often in a row the job has released its pods."""
    time: datetime
    """When it last did."""


class AdmissionStatus(Message):
    queue: str
    """The LocalQueue."""
    workload: str | None = None
    """The Workload with which the job asks for all its pods."""
    admitted: bool = False
    """Whether the job has its quota, and so may have pods."""
    cluster_queue: str | None = None
    """The ClusterQueue whose quota it has."""
    flavors: list[str] | None = None
    """The ResourceFlavors that its pods run on."""


class Status(Progress):
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    phase: Phase = "Pending"
    """Where the job is in its life."""
    message: str = ""
    """Why the job waits or failed, and what to do about it."""
    attempt: int = 0
    """How many times the trainer has been started."""
    restarts: int = 0
    """The restarts that count against `backoffLimit`."""
    conditions: list[Condition] = Field(default=[])
    """For `kubectl wait` and other programs."""
    admission: AdmissionStatus | None = None
    """The job's place in a Kueue queue, while it waits there or runs."""
    images: Images | None = None
    """The operator's defaults when the job first started. An upgrade leaves them alone."""
    service_account: str | None = None
    """That of the last trainer, with which the command reads `storage.url` while there is none."""
    edits: EditStatus | None = None
    """What the operator needs to keep an edit from failing the job."""
    evictions: list[EvictionStatus] | None = None
    """The pods that a node has evicted for their disk or memory."""
    autoscale: AutoscaleStatus | None = None
    """What `inference.autoscale` has decided."""
    chat: ChatStatus | None = None
    """How to talk to the policy while it trains."""
    submitter: str | None = None
    """The user who created the job, if that is known."""
    usage: Usage | None = None
    """The GPU time that its pods have held. A job that an older release started has none."""
    start_time: datetime | None = None
    """When the job started, or was last resumed or admitted."""
    last_step_time: datetime | None = None
    """When `step` last changed, the trainer began to run, or it was `Evaluating`."""
    retry_time: datetime | None = None
    """When a job that released its pods, because only some of them fitted, tries again at the
    latest."""
    release: ReleaseStatus | None = None
    """Its releases since it last had all the pods that it needs."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
