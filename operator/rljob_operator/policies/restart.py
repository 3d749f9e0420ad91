"""Whether another attempt follows one that has ended, and when."""

from rljob.api.wire import Notice
from rljob_operator.objects import DISRUPTIONS, FIRST_STEP, RESTARTS
from rljob_operator.policies.pod_exit import TrainerExit
from rljob_operator.view import JobView

MAX_DELAY_SECONDS = 300


def restarts(view: JobView) -> int:
    job = view.trainer_job
    return max(view.job.status.restarts, job.count(RESTARTS) if job else 0)


def disruptions(view: JobView, end: TrainerExit | None) -> int:
    """Attempts in a row that a node ended before any new step. They only lengthen the wait."""
    job = view.trainer_job or view.worker_job
    if not (job and end and end.kind == "Disrupted" and end.time):
        return 0
    return job.count(DISRUPTIONS) + 1 if view.job.status.step <= job.count(FIRST_STEP) else 0


def failure(view: JobView, end: TrainerExit) -> Notice | None:
    """Why the job has failed, if it has."""
    if end.kind == "Permanent":
        return end.notice
    limit = view.job.spec.backoff_limit
    if end.kind == "Crashed" and restarts(view) >= limit:
        message = f"No restart is left (backoffLimit is {limit}). {end.notice.message}"
        return Notice(reason="BackoffLimitExceeded", message=message)
    return None


def may_start(view: JobView, end: TrainerExit | None) -> bool:
    """One leader at a time, and not in a tight loop. Workers write nothing, so they may overlap."""
    if any(not p.over and not p.state("trainer", "terminated") for p in view.pods("trainer")):
        return False
    if end and end.kind == "Unclear":
        return False
    delay = view.job.config.restart_delay_seconds
    if end and end.time:
        doublings = restarts(view) if end.kind == "Crashed" else disruptions(view, end)
        return view.reached(end.time, min(delay * 2 ** min(doublings, 16), MAX_DELAY_SECONDS))
    return view.trainer_job is None or view.reached(view.trainer_job.created, delay)
