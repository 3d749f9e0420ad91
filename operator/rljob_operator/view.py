"""Everything that is known about one job at one moment: the only input of every decision."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from rljob.api.wire import Report
from rljob_operator.job import ManagedJob
from rljob_operator.objects import JobObject, Object, Pod


@dataclass(frozen=True)
class PollResult:
    """What came of asking the running trainer for its report."""

    report: Report | None = None
    """The last one that arrived."""
    error: str | None = None
    """Why the last request failed."""
    silent_since: datetime | None = None
    refusal: str | None = None
    """Why the trainer did not take the settings of `refused_generation`."""
    refused_generation: int = 0


@dataclass
class JobView:
    job: ManagedJob
    children: list[JobObject]
    now: datetime
    deleted_leader: Pod | None = None
    """The last trainer pod to be deleted. No pass may have seen its termination message."""
    evicted_replica: Pod | None = None
    """The last replica that its node ended. The StatefulSet deletes such a pod at once."""
    poll: PollResult = field(default_factory=PollResult)
    warnings: list[Object] = field(default_factory=list)
    """Warning events about the children. Some refusals show nowhere else."""
    wake: datetime | None = None
    """The first moment at which `reached` would give another answer."""

    def reached(self, start: datetime, seconds: float = 0) -> bool:
        """Decisions read the clock only through this, so that none can miss its time."""
        due = start + timedelta(seconds=seconds)
        if due > self.now:
            self.wake = min(due, self.wake or due)
        return due <= self.now

    def all(self, kind: str) -> list[JobObject]:
        return [child for child in self.children if child.kind == kind]

    def pods(self, role: str | None = None) -> list[Pod]:
        pods = (c for c in self.children if isinstance(c, Pod) and role in (None, c.role))
        return sorted(pods, key=lambda pod: (len(pod.name), pod.name))

    @property
    def stateful_set(self) -> JobObject | None:
        return next(iter(self.all("StatefulSet")), None)

    @property
    def attempt(self) -> int:
        """An attempt's Job is created before the status records it."""
        return max([self.job.status.attempt, *(child.attempt for child in self.children)])

    @property
    def trainer_job(self) -> JobObject | None:
        return self._job("trainer")

    @property
    def worker_job(self) -> JobObject | None:
        return self._job("worker")

    def _job(self, role: str) -> JobObject | None:
        wanted = role, self.attempt
        return next((job for job in self.all("Job") if (job.role, job.attempt) == wanted), None)

    @property
    def workers(self) -> list[Pod]:
        attempt = self.attempt
        return [pod for pod in self.pods("worker") if pod.attempt == attempt]

    @property
    def trainer(self) -> Pod | None:
        """The leader: the pod that runs the coordinator."""
        attempt = self.attempt
        return next((pod for pod in self.pods("trainer") if pod.attempt == attempt), None)

    @property
    def last_trainer(self) -> Pod | None:
        """This attempt's pod, even if it has been deleted."""
        deleted_leader = self.deleted_leader
        return self.trainer or (
            deleted_leader if deleted_leader and deleted_leader.attempt == self.attempt else None
        )

    @property
    def replicas(self) -> list[Pod]:
        return [pod for pod in self.pods("inference") if not pod.deleting and not pod.over]

    @property
    def report(self) -> Report | None:
        """This attempt's newest report: its termination message, or else its last answer."""
        report = _final_report(self.last_trainer) or self.poll.report
        return report if report and report.attempt == self.attempt else None

    @property
    def previous_report(self) -> Report | None:
        """How the attempt before ended. The pass that first sees it may already start the next."""
        pods, before = [*self.pods("trainer"), self.deleted_leader], self.attempt - 1
        return _final_report(next((pod for pod in pods if pod and pod.attempt == before), None))


def _final_report(pod: Pod | None) -> Report | None:
    end = pod.state("trainer", "terminated") if pod else None
    return final_report(end) if end else None


def final_report(end: Object) -> Report | None:
    try:
        return Report.model_validate_json(end.get("message", ""))
    except ValueError:
        return None  # the end of a log
