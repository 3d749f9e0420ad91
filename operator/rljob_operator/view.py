"""What is known about a job: the only input of every decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from rljob.api.wire import Notice, Report
from rljob_operator.job import ManagedJob
from rljob_operator.kube.warnings import EventsByUID
from rljob_operator.objects import JobObject, Pod
from rljob_operator.workloads import Grant


def explain(reason: str, message: str = "") -> Notice:
    return Notice(reason=reason, message=message)


class PollResult(NamedTuple):
    """What came of asking the running trainer for its report."""

    report: Report | None = None
    """The last one that arrived."""
    error: str | None = None
    """Why the last request failed."""
    silent_since: datetime | None = None
    refusal: str | None = None
    """Why the trainer did not take the settings of `refused_generation`."""
    refused_generation: int = 0


class Surroundings(NamedTuple):
    """What is known of the room that a job shares with others."""

    quotas: Sequence[JobObject] = ()
    """Its namespace's ResourceQuotas."""
    jobs: Callable[[], list[JobObject]] = list
    """All RLJobs, oldest first."""
    neighbours: Callable[["JobView"], list["JobView"]] = lambda view: [view]
    """The unfinished jobs of a job's namespace, itself among them, oldest first."""
    freed: datetime | None = None
    """When a job that has ended, or is suspended, last left a node."""
    vacated: datetime | None = None
    """When one of its own pods last went."""


@dataclass
class JobView:
    """One job at one moment."""

    job: ManagedJob
    children: list[JobObject]
    now: datetime
    deleted: dict[str, Pod] = field(default_factory=dict)
    """By role, the last deleted leader and evicted replica. Their end may have gone unseen."""
    poll: PollResult = field(default_factory=PollResult)
    warnings: EventsByUID = field(default_factory=dict)
    """Warning events about the children. Some refusals show nowhere else."""
    served: frozenset[str] = frozenset()
    """The optional kinds that the cluster has."""
    surroundings: Surroundings = field(default_factory=Surroundings)
    refusal: Notice | None = None
    """Why this pass could not write a child."""
    wake: datetime | None = None
    """The first moment at which `reached` would give another answer."""

    def reached(self, start: datetime, seconds: float = 0) -> bool:
        """Whether `seconds` have passed since `start`. If not, a pass follows when they have."""
        due = start + timedelta(seconds=seconds)
        if due > self.now:
            self.wake = min(due, self.wake or due)
        return due <= self.now

    def all(self, kind: str, role: str | None = None) -> list[JobObject]:
        return [c for c in self.children if c.kind == kind and role in (None, c.role)]

    def pods(self, role: str | None = None) -> list[Pod]:
        pods = (pod for pod in self.all("Pod", role) if isinstance(pod, Pod))
        return sorted(pods, key=lambda pod: (len(pod.name), pod.name))

    @property
    def attempt(self) -> int:
        """The newest attempt. Its Job is created before the status records it."""
        return max([self.job.status.attempt, *(child.attempt for child in self.children)])

    def workload(self, role: str) -> JobObject | None:
        """The StatefulSet or Deployment of a role beside the trainer."""
        return next(iter(self.all("StatefulSet", role) + self.all("Deployment", role)), None)

    def live(self, role: str) -> list[Pod]:
        return [pod for pod in self.pods(role) if not pod.deleting and not pod.over]

    def ready(self, role: str) -> int:
        return sum(pod.ready for pod in self.live(role))

    def wanted(self, role: str) -> int:
        """How many pods a role beside the trainer should have now."""
        return self.grant.allows(role, self.job.replicas[role]) if self.wants_replicas else 0

    @property
    def grant(self) -> Grant:
        """What Kueue has been asked for, and has given."""
        return Grant.of(self.all("Workload") if self.served else [])

    def needed(self, role: str) -> int:
        """How many of those the job counts on. An autoscaler's further ones may never come."""
        wanted = self.wanted(role)
        return min(wanted, self.job.spec.inference.fewest) if role == "inference" else wanted

    @property
    def wants_replicas(self) -> bool:
        """Whether any warm start is near enough to its end. Once that holds, it always will."""
        job, inference = self.job, self.workload("inference")
        if not job.spec.warm_start or (inference and inference.spec["replicas"]):
            return True
        known = [job.status, *([self.report.progress] if self.report else [])]
        return job.spec.samples and any(
            one.step or (one.warm_start and one.warm_start.replicas_wanted) for one in known
        )

    @property
    def needs_replicas(self) -> bool:
        """Whether the job can make no step without them, as it has no warm start left to do."""
        reported = self.report.progress.warm_start if self.report else None
        warm_start = reported or self.job.status.warm_start
        warming_up = warm_start and not warm_start.done and not self.job.status.step
        return self.wants_replicas and not warming_up

    @property
    def leader_job(self) -> JobObject | None:
        return next((j for j in self.all("Job", "trainer") if j.attempt == self.attempt), None)

    @property
    def worker_job(self) -> JobObject | None:
        return next((j for j in self.all("Job", "worker") if j.attempt == self.attempt), None)

    @property
    def leader(self) -> Pod | None:
        """The trainer's pod that runs the coordinator."""
        return next((pod for pod in self.pods("trainer") if pod.attempt == self.attempt), None)

    @property
    def workers(self) -> list[Pod]:
        attempt = self.attempt
        return [pod for pod in self.pods("worker") if pod.attempt == attempt]

    @property
    def model_pods(self) -> list[Pod]:
        """The pods of vLLM and of the trainer that hold a node, and so any GPUs."""
        return [pod for pod in self.pods() if pod.role != "sandbox" and pod.placed and not pod.over]

    def leader_of(self, attempt: int) -> Pod | None:
        """An attempt's leader, even if it has been deleted."""
        pods = [*self.pods("trainer"), self.deleted.get("trainer")]
        return next((pod for pod in pods if pod and pod.attempt == attempt), None)

    def final_report(self, attempt: int) -> Report | None:
        pod = self.leader_of(attempt)
        return pod.trainer_end.report if pod and pod.trainer_end else None

    @property
    def report(self) -> Report | None:
        """This attempt's newest report: its termination message, or else its last answer."""
        report = self.final_report(self.attempt) or self.poll.report
        return report if report and report.attempt == self.attempt else None

    @property
    def notice(self) -> Notice | None:
        """What that report says holds the run up, or ended it."""
        return report.notice if (report := self.report) else None
