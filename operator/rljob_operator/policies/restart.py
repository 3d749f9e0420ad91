"""Whether another attempt follows one that has ended, and when."""

from rljob.api.reasons import Reason
from rljob.api.wire import Notice
from rljob_operator.job import steps_made
from rljob_operator.objects import DISRUPTIONS, FIRST_STEP, RESTARTS
from rljob_operator.policies.exits import ExitKind, TrainerExit
from rljob_operator.view import JobView, explain

MAX_DELAY_SECONDS = 300


def restarts(view: JobView) -> int:
    """The crashes that count against `backoffLimit`."""
    job, edits = view.leader_job, view.job.status.edits
    if edits and edits.failed_attempt == view.attempt:
        return edits.restarts
    return max(view.job.status.restarts, job.count(RESTARTS) if job else 0)


def disruptions(view: JobView, end: TrainerExit | None) -> int:
    """Attempts in a row that a node ended before any new step. They only lengthen the wait."""
    job = view.leader_job or view.worker_job
    if not (job and end and end.kind is ExitKind.DISRUPTED and end.time):
        return 0
    return job.count(DISRUPTIONS) + 1 if steps_made(view.job.status) <= job.count(FIRST_STEP) else 0


def failure(view: JobView, end: TrainerExit) -> Notice | None:
    """Why the job has failed, if it has."""
    if end.kind is ExitKind.PERMANENT:
        return end.notice
    limit = view.job.spec.backoff_limit
    if end.kind is ExitKind.CRASHED and restarts(view) >= limit:
        message = f"No restart is left (backoffLimit is {limit}). {end.notice.message}"
        return explain(Reason.BACKOFF_LIMIT_EXCEEDED, message)
    return None


def may_start(view: JobView, end: TrainerExit | None) -> bool:
    """Whether the last leader and the back-off are over. Workers write nothing, so may overlap."""
    if any(not p.over and not p.trainer_end for p in view.pods("trainer")):
        return False
    if end and end.kind is ExitKind.UNCLEAR:
        return False
    delay = view.job.config.restart_delay_seconds
    if end and end.time:
        doublings = restarts(view) if end.kind is ExitKind.CRASHED else disruptions(view, end)
        return view.reached(end.time, min(delay * 2 ** min(doublings, 16), MAX_DELAY_SECONDS))
    return view.leader_job is None or view.reached(view.leader_job.created, delay)
