"""A job's phase, and the one thing that is most worth saying about it."""

from dataclasses import dataclass

from rljob.api.status import Phase
from rljob.api.wire import Notice
from rljob_operator.plan import Plan
from rljob_operator.policies import placement, restart, rolling_update
from rljob_operator.status import diagnosis
from rljob_operator.view import JobView


@dataclass(frozen=True)
class Assessment:
    phase: Phase
    notice: Notice
    trouble: bool = False
    """Whether the notice is of something wrong, and not of an ordinary wait."""
    progressing: bool = False


def assess(view: JobView, plan: Plan, refusal: Notice | None) -> Assessment:
    if plan.ending:
        succeeded = plan.ending.succeeded
        return Assessment("Succeeded" if succeeded else "Failed", plan.ending.notice)
    if plan.suspended:
        if any(not pod.over for pod in view.pods()) or view.stateful_set:
            notice = Notice(
                reason="Suspending", message="Saving a checkpoint and freeing the pods."
            )
            return Assessment(view.job.status.phase, notice)
        message = f"{_parting_words(view)}Set spec.suspend to false to resume."
        if view.job.status.phase == "Suspended" and not view.report:
            message = view.job.status.message
        return Assessment("Suspended", Notice(reason="Suspended", message=message))
    if plan.retry_time:
        return Assessment("Pending", _released(view, plan), trouble=True)
    return _active(view, plan, refusal)


def _parting_words(view: JobView) -> str:
    """Such as that the last checkpoint failed."""
    notice = view.report.notice if view.report and view.report.state == "Stopped" else None
    return f"The trainer said: {notice.message.rstrip('.')}. " if notice else ""


def _released(view: JobView, plan: Plan) -> Notice:
    old = view.job.status
    if old.retry_time == plan.retry_time:
        return Notice(reason="PodsReleased", message=old.message)
    cause = diagnosis.of_trainer(view) or diagnosis.of_inference(view)
    message = (
        f"Only some of the job's pods could be placed, so it released them all until "
        f"{plan.retry_time:%Y-%m-%d %H:%M:%S} UTC. {cause.message if cause else old.message}"
    )
    return Notice(reason="PodsReleased", message=message.strip())


def _active(view: JobView, plan: Plan, refusal: Notice | None) -> Assessment:
    old, report = view.job.status, view.report
    end = plan.exit if not view.trainer_job or not plan.launch or refusal else None
    unchanged = old.phase == "Running" and old.attempt == view.attempt
    running = not end and (report.state != "Starting" if report else unchanged)
    phase: Phase = "Running" if running else "Starting" if placement.scheduled(view) else "Pending"

    replicas = diagnosis.of_inference(view)
    serving = any(pod.ready for pod in view.replicas)
    alarming = end and (end.kind in ("Crashed", "Unclear") or restart.disruptions(view, end) > 1)
    crash = end.notice if end and alarming else None
    blocker = (
        (None if running else refusal)
        or crash
        or (None if end else diagnosis.of_trainer(view))
        or (None if serving else replicas)
        or (None if end else diagnosis.of_run(view))
    )
    if blocker:
        return Assessment(phase, blocker, trouble=True)
    if hindrance := refusal or rolling_update.refusal(view) or replicas or diagnosis.remark(view):
        return Assessment(phase, hindrance, trouble=True, progressing=True)
    if running:
        notice = Notice(reason="Training", message="")
    elif end:
        notice = Notice(
            reason="Restarting",
            message=f"{end.notice.message} {_parting_words(view)}Another will follow.",
        )
    elif phase == "Pending":
        notice = Notice(reason="Scheduling", message="Waiting for the pods to be placed.")
    else:
        starting = Notice(reason="Starting", message="Pulling images and starting the pods.")
        notice = (report and report.notice) or starting
    return Assessment(phase, notice, progressing=True)
