"""What should become of a job now: the policies, in their order of precedence."""

from dataclasses import dataclass
from datetime import datetime

from rljob.api.wire import Notice
from rljob_operator.builders import trainer
from rljob_operator.policies import attempt_exit, crash_loop, deadline, placement, pod_exit, restart
from rljob_operator.view import JobView


@dataclass(frozen=True)
class Ending:
    succeeded: bool
    notice: Notice


@dataclass(frozen=True)
class Launch:
    attempt: int
    restarts: int
    disruptions: int


@dataclass(frozen=True)
class Plan:
    ending: Ending | None = None
    suspended: bool = False
    retry_time: datetime | None = None
    launch: Launch | None = None
    stop_trainer: bool = False
    """Whether the trainer must make way for one with other settings."""
    stop_leader: bool = False
    """Whether the leader has outlived one of its workers."""
    exit: pod_exit.TrainerExit | None = None
    """How the newest attempt ended, if it has."""

    @property
    def runs(self) -> bool:
        """Whether the job should have pods."""
        return not (self.ending or self.suspended or self.retry_time)


def decide(view: JobView) -> Plan:
    job = view.job
    if job.finished:
        done = job.condition("Complete") or job.condition("Failed")
        notice = Notice(reason=done.reason if done else "Finished", message=job.status.message)
        return Plan(Ending(job.status.phase == "Succeeded", notice))
    end = attempt_exit.exit_of(view)
    if end and end.kind == "Succeeded":
        return Plan(Ending(True, end.notice))
    failure = (end and restart.failure(view, end)) or deadline.exceeded(view)
    if failure:
        return Plan(Ending(False, failure))
    if job.spec.suspend:
        return Plan(suspended=True)
    if failure := crash_loop.failure(view):
        return Plan(Ending(False, failure))
    # To release the pods now would delete the evidence of a crash that is yet to be counted.
    pending = end and end.kind in ("Crashed", "Unclear")
    if not pending and (retry_time := placement.retry_time(view)):
        return Plan(retry_time=retry_time)
    if view.trainer_job and not end:
        return Plan(stop_trainer=view.trainer_job.revision != trainer.revision(job))
    if not restart.may_start(view, end):
        by_worker = end and end.kind != "Unclear" and not pod_exit.of_leader(view)
        return Plan(exit=end, stop_leader=bool(by_worker))
    crashed = end is not None and end.kind == "Crashed"
    launch = Launch(
        view.attempt + 1, restart.restarts(view) + crashed, restart.disruptions(view, end)
    )
    return Plan(launch=launch, exit=end)
