"""How an attempt ended, and whether another follows."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from rljob.api.errors import EXIT_PERMANENT
from rljob.api.wire import Notice
from rljob_operator.objects import (
    FIRST_STEP,
    RESTARTS,
    SETBACKS,
    Object,
    Pod,
    dig,
    last_words,
    moment,
)
from rljob_operator.view import View, final_report

SETTLE_SECONDS = 5
MAX_DELAY_SECONDS = 300


@dataclass(frozen=True)
class Exit:
    kind: Literal["Succeeded", "Permanent", "Crashed", "Disrupted"]
    notice: Notice
    time: datetime | None = None
    """None if somebody asked for it."""


def restarts(view: View) -> int:
    job = view.trainer_job
    return max(view.job.status.restarts, job.count(RESTARTS) if job else 0)


def setbacks(view: View, end: Exit | None) -> int:
    """Attempts in a row that a node ended before any new step. They only lengthen the wait."""
    job = view.trainer_job
    if not (job and end and end.kind == "Disrupted" and end.time):
        return 0
    return job.count(SETBACKS) + 1 if view.job.status.step <= job.count(FIRST_STEP) else 0


def exit_of(view: View) -> Exit | None:
    """None before the first attempt, and while the newest is under way."""
    job, pod = view.trainer_job, view.last_trainer
    end = pod.state("trainer", "terminated") if pod else None
    done = end["exitCode"] == 0 if end else bool(job and job.holds("Complete"))
    if done:
        remark = view.report.notice if end and view.report else None
        return Exit(
            "Succeeded", Notice(reason="Completed", message=remark.message if remark else "")
        )
    if end and end["exitCode"] == EXIT_PERMANENT:
        report = final_report(end)
        unexplained = Notice(reason="TrainerFailed", message=f"The {last_words('trainer', end)}")
        return Exit("Permanent", (report and report.notice) or unexplained)
    if not job or job.deleting:
        return _disrupted("was stopped") if view.attempt else None
    if pod is None:
        gave_up = job.holds("Failed") or job.holds("FailureTarget")
        return _disrupted("was deleted") if gave_up else None
    if pod.deleting or pod is not view.trainer:
        return _disrupted("was deleted", pod)
    if pod.over:
        return _failure(pod, end)
    # Another container keeps the pod running, or the kubelet has yet to say that it evicted it.
    if end and view.reached(moment(end.get("finishedAt")) or pod.created, SETTLE_SECONDS):
        return _failure(pod, end)
    return None


def _disrupted(what: str, pod: Pod | None = None) -> Exit:
    why = pod and (pod.condition("DisruptionTarget").get("message") or pod.status.get("message"))
    message = f"The trainer {what}" + (f" ({why})." if why else ".")
    return Exit("Disrupted", Notice(reason="TrainerDisrupted", message=message))


def _ended_by_node(what: str, pod: Pod, end: Object | None) -> Exit:
    return replace(_disrupted(what, pod), time=moment(dig(end, "finishedAt")) or pod.created)


def _failure(pod: Pod, end: Object | None) -> Exit:
    if pod.holds("DisruptionTarget"):
        return _ended_by_node("was evicted", pod, end)
    ends = [(c["name"], dig(c, "state", "terminated")) for c in pod.containers]
    failed = [("trainer", end)] if end else [(n, e) for n, e in ends if e and e["exitCode"]]
    if pod.status.get("reason") == "Evicted":  # for passing a limit of its own
        return _crashed(pod.status.get("message", "it was evicted"), pod.created)
    if not failed or failed[0][1].get("reason") in ("Unknown", "ContainerStatusUnknown"):
        return _ended_by_node("was refused or lost by its node", pod, end)
    name, how = failed[0]
    if (report := final_report(how)) is not None:
        how = how | {"message": report.notice.message if report.notice else ""}
    reason = "OOMKilled" if how.get("reason") == "OOMKilled" else "TrainerCrashed"
    return _crashed(last_words(name, how), moment(how.get("finishedAt")) or pod.created, reason)


def _crashed(words: str, time: datetime, reason: str = "TrainerCrashed") -> Exit:
    return Exit("Crashed", Notice(reason=reason, message=f"The trainer crashed: {words}"), time)


def verdict(view: View, end: Exit) -> Notice | None:
    """Why the job has failed, if it has."""
    if end.kind == "Permanent":
        return end.notice
    limit = view.job.spec.backoff_limit
    if end.kind == "Crashed" and restarts(view) >= limit:
        message = f"No restart is left (backoffLimit is {limit}). {end.notice.message}"
        return Notice(reason="BackoffLimitExceeded", message=message)
    return None


def may_start(view: View, end: Exit | None) -> bool:
    """One trainer at a time, and not in a tight loop."""
    if any(not p.over and not p.state("trainer", "terminated") for p in view.pods("trainer")):
        return False
    delay = view.job.config.restart_delay_seconds
    if end and end.time:
        doublings = restarts(view) if end.kind == "Crashed" else setbacks(view, end)
        return view.reached(end.time, min(delay * 2 ** min(doublings, 16), MAX_DELAY_SECONDS))
    return view.trainer_job is None or view.reached(view.trainer_job.created, delay)
