"""Fails a job whose replicas or teacher cannot start, which a StatefulSet would retry for ever."""

from rljob.api.reasons import Reason
from rljob.api.wire import Notice
from rljob_operator.job import steps_made
from rljob_operator.policies import rolling_update
from rljob_operator.view import JobView, explain

RESTARTS = 3
PATIENCE_SECONDS = 600
"""The wait for a job that has made steps, as it has more to lose by a passing fault or bad edit."""


def failure(view: JobView) -> Notice | None:
    return _of_role(view, "inference", "replica") or _of_role(view, "teacher", "teacher")


def _of_role(view: JobView, role: str, noun: str) -> Notice | None:
    if view.ready(role):
        return None
    for pod in view.live(role):
        if steps_made(view.job.status) and not view.reached(pod.since("Ready"), PATIENCE_SECONDS):
            continue
        for container in pod.containers:
            end = container.last_terminated
            if not end or container.restarts < RESTARTS or pod.holds("DisruptionTarget"):
                continue
            # Restarts add up over a long run, so only a start that never became ready counts.
            started = end.started_at
            never_ready = not started or not started.timestamp() or started >= pod.since("Ready")
            succeeded = end.exit_code == 0 and container.ready  # an init container
            mended = pod.revision != rolling_update.revision(view.job, role)
            if never_ready and not (succeeded or container.running or mended):
                message = (
                    f"No {noun} can start. In pod {pod.name}, after {container.restarts} "
                    f"restarts, {end.describe(container.name)}"
                )
                return explain(Reason.INFERENCE_CRASHED, message)
    return None
