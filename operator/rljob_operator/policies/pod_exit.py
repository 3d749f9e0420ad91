"""How one pod of an attempt ended, and whose fault that was."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from rljob.api.errors import EXIT_PERMANENT, EXIT_WORKER_LOST
from rljob.api.wire import Notice
from rljob_operator.objects import Object, Pod, describe_exit, dig, moment
from rljob_operator.view import JobView, final_report

SETTLE_SECONDS = 5


@dataclass(frozen=True)
class TrainerExit:
    kind: Literal["Succeeded", "Permanent", "Crashed", "Disrupted", "Unclear"]
    """`Unclear` until the other pods, by how they end, have shown who is to blame."""
    notice: Notice
    time: datetime | None = None
    """None if somebody asked for it."""


def of_leader(view: JobView) -> TrainerExit | None:
    """None before the first attempt, and while the newest one's leader runs."""
    job, pod = view.trainer_job, view.last_trainer
    end = pod.state("trainer", "terminated") if pod else None
    done = end["exitCode"] == 0 if end else bool(job and job.holds("Complete"))
    if done:
        remark = view.report.notice if end and view.report else None
        return TrainerExit(
            "Succeeded", Notice(reason="Completed", message=remark.message if remark else "")
        )
    if pod and end and end["exitCode"] == EXIT_PERMANENT:
        return _permanent(pod, end)
    if not job or job.deleting:
        return disrupted("The trainer was stopped") if view.attempt else None
    if pod is None:
        gave_up = job.holds("Failed") or job.holds("FailureTarget")
        return disrupted("The trainer was deleted") if gave_up else None
    if pod.deleting or pod is not view.trainer:
        return _taken(pod, "was deleted")
    return _failure(view, pod, end)


def of_worker(view: JobView, pod: Pod) -> TrainerExit | None:
    """None while it runs, and if it has only followed its leader out."""
    if has_left(pod):
        return None
    end = pod.state("trainer", "terminated")
    if end and end["exitCode"] == EXIT_PERMANENT:
        return _permanent(pod, end)
    return _taken(pod, "was deleted") if pod.deleting else _failure(view, pod, end)


def has_left(pod: Pod) -> bool:
    """Whether it has ended for want of the others, and by no fault of its own."""
    return dig(pod.state("trainer", "terminated"), "exitCode") in (0, EXIT_WORKER_LOST)


def disrupted(what: str, time: datetime | None = None) -> TrainerExit:
    return TrainerExit("Disrupted", Notice(reason="TrainerDisrupted", message=f"{what}."), time)


def finished(pod: Pod) -> datetime:
    return moment(dig(pod.state("trainer", "terminated"), "finishedAt")) or pod.created


def _subject(pod: Pod) -> str:
    return f"Worker pod {pod.name}" if pod.role == "worker" else "The trainer"


def _permanent(pod: Pod, end: Object) -> TrainerExit:
    report = final_report(end)
    message = f"{_subject(pod)} gave up: {describe_exit('trainer', end)}"
    unexplained = Notice(reason="TrainerFailed", message=message)
    return TrainerExit("Permanent", (report and report.notice) or unexplained)


def _taken(pod: Pod, how: str, time: datetime | None = None) -> TrainerExit:
    why = pod.condition("DisruptionTarget").get("message") or pod.status.get("message")
    return disrupted(f"{_subject(pod)} {how}" + (f" ({why})" if why else ""), time)


def _failure(view: JobView, pod: Pod, end: Object | None) -> TrainerExit | None:
    # Another container keeps the pod running, or the kubelet has yet to say that it evicted it.
    if not pod.over and not (end and view.reached(finished(pod), SETTLE_SECONDS)):
        return None
    if pod.holds("DisruptionTarget"):
        return _taken(pod, "was evicted", finished(pod))
    ends = [(c["name"], dig(c, "state", "terminated")) for c in pod.containers]
    failed = [("trainer", end)] if end else [(n, e) for n, e in ends if e and e["exitCode"]]
    if pod.status.get("reason") == "Evicted":  # for passing a limit of its own
        return _crashed(pod, pod.status.get("message", "it was evicted"), pod.created)
    if not failed or failed[0][1].get("reason") in ("Unknown", "ContainerStatusUnknown"):
        return _taken(pod, "was refused or lost by its node", finished(pod))
    name, how = failed[0]
    if (report := final_report(how)) is not None:
        how = how | {"message": report.notice.message if report.notice else ""}
    reason = "OOMKilled" if how.get("reason") == "OOMKilled" else "TrainerCrashed"
    time = moment(how.get("finishedAt")) or pod.created
    return _crashed(pod, describe_exit(name, how), time, reason)


def _crashed(pod: Pod, words: str, time: datetime, reason: str = "TrainerCrashed") -> TrainerExit:
    return TrainerExit(
        "Crashed", Notice(reason=reason, message=f"{_subject(pod)} crashed: {words}"), time
    )
