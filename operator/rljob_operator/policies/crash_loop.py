"""A StatefulSet restarts a container for ever. A job whose replicas cannot start fails instead."""

from rljob.api.wire import Notice
from rljob_operator.builders import inference
from rljob_operator.objects import dig, last_words, moment
from rljob_operator.view import View

MIN_RESTARTS = 2


def verdict(view: View) -> Notice | None:
    if any(pod.ready for pod in view.replicas):
        return None
    limit = max(view.job.spec.backoff_limit, MIN_RESTARTS)
    for pod in view.replicas:
        for container in pod.containers:
            end = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
            if not end or container["restartCount"] < limit or pod.holds("DisruptionTarget"):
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
                    f"restarts, {last_words(container['name'], end)}"
                )
                return Notice(reason="InferenceCrashed", message=message)
    return None
