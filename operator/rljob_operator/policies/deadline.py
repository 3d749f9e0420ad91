"""The time limits `activeDeadlineSeconds` and `ttlSecondsAfterFinished`."""

from rljob.api.reasons import Reason
from rljob.api.wire import Notice
from rljob_operator.view import JobView, explain


def exceeded(view: JobView) -> Notice | None:
    spec, start = view.job.spec, view.job.status.start_time
    limit = spec.active_deadline_seconds
    if limit and start and not spec.suspend and view.reached(start, limit):
        message = (
            f"The job ran for longer than activeDeadlineSeconds ({limit}). To go on, create a job "
            "whose checkpoint.resumeFrom is this one's status.output.location."
        )
        return explain(Reason.DEADLINE_EXCEEDED, message)
    return None


def expired(view: JobView) -> bool:
    """Whether a finished job is due to be deleted."""
    ttl, end = view.job.spec.ttl_seconds_after_finished, view.job.status.completion_time
    return ttl is not None and end is not None and view.reached(end, ttl)
