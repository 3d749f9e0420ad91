"""`activeDeadlineSeconds` and `ttlSecondsAfterFinished`."""

from rljob.api.wire import Notice
from rljob_operator.view import JobView


def exceeded(view: JobView) -> Notice | None:
    spec, start = view.job.spec, view.job.status.start_time
    limit = spec.active_deadline_seconds
    if limit and start and not spec.suspend and view.reached(start, limit):
        message = (
            f"The job ran for longer than activeDeadlineSeconds ({limit}). To go on, create a job "
            "whose checkpoint.resumeFrom is this one's status.output.location."
        )
        return Notice(reason="DeadlineExceeded", message=message)
    return None


def expired(view: JobView) -> bool:
    ttl, end = view.job.spec.ttl_seconds_after_finished, view.job.status.completion_time
    return ttl is not None and end is not None and view.reached(end, ttl)
