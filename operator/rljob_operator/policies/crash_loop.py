"""A StatefulSet restarts a container for ever. A job whose replicas cannot start fails instead."""

from rljob.api.wire import Notice
from rljob_operator.builders import inference
from rljob_operator.objects import describe_exit, dig, moment
from rljob_operator.view import JobView

RESTARTS = 3
PATIENCE_SECONDS = 600
"""For a job that has made steps, and so has more to lose by a passing fault or a bad edit."""


def failure(view: JobView) -> Notice | None:
    if any(pod.ready for pod in view.replicas):
        return None
    for pod in view.replicas:
        if view.job.status.step and not view.reached(pod.since("Ready"), PATIENCE_SECONDS):
            continue
        for container in pod.containers:
            end = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
            if not end or container["restartCount"] < RESTARTS or pod.holds("DisruptionTarget"):
                continue
            # Restarts add up over a long run. Only a life that never became ready is damning.
            started = moment(end.get("startedAt"))
            never_ready = not started or not started.timestamp() or started >= pod.since("Ready")
            succeeded = end["exitCode"] == 0 and container.get("ready")  # an init container
            trying = dig(container, "state", "running") is not None
            mended = pod.revision != inference.revision(view.job)
            if never_ready and not (succeeded or trying or mended):
                message = (
                    f"No replica can start. In pod {pod.name}, after {container['restartCount']} "
                    f"restarts, {describe_exit(container['name'], end)}"
                )
                return Notice(reason="InferenceCrashed", message=message)
    return None
