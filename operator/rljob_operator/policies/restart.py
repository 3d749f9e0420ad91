"""Whether another attempt follows one that has ended, and when."""

from rljob.api.wire import Notice
from rljob_operator.objects import FIRST_STEP, RESTARTS, SETBACKS
from rljob_operator.policies.exits import Exit
from rljob_operator.view import View

MAX_DELAY_SECONDS = 300


def restarts(view: View) -> int:
    job = view.trainer_job
    return max(view.job.status.restarts, job.count(RESTARTS) if job else 0)


def setbacks(view: View, end: Exit | None) -> int:
    """Attempts in a row that a node ended before any new step. They only lengthen the wait."""
    job = view.trainer_job or view.worker_job
    if not (job and end and end.kind == "Disrupted" and end.time):
        return 0
    return job.count(SETBACKS) + 1 if view.job.status.step <= job.count(FIRST_STEP) else 0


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
    """One leader at a time, and not in a tight loop. Workers write nothing, so they may overlap."""
    if any(not p.over and not p.state("trainer", "terminated") for p in view.pods("trainer")):
        return False
    if end and end.kind == "Unclear":
        return False
    delay = view.job.config.restart_delay_seconds
    if end and end.time:
        doublings = restarts(view) if end.kind == "Crashed" else setbacks(view, end)
        return view.reached(end.time, min(delay * 2 ** min(doublings, 16), MAX_DELAY_SECONDS))
    return view.trainer_job is None or view.reached(view.trainer_job.created, delay)
