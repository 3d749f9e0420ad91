"""Works out a job's phase and its message."""

from typing import NamedTuple

from rljob.api.reasons import Reason
from rljob.api.status import Phase
from rljob.api.wire import Notice
from rljob_operator.plan import Plan
from rljob_operator.policies import admission, placement, restart, rolling_update
from rljob_operator.status import diagnosis, stalls
from rljob_operator.view import JobView, explain


class Assessment(NamedTuple):
    """A job's phase, and the one thing that is most worth saying about it."""

    phase: Phase
    notice: Notice
    trouble: bool = False
    """Whether the notice is of something wrong, and not of an ordinary wait."""
    progressing: bool = False


def assess(view: JobView, plan: Plan) -> Assessment:
    old = view.job.status
    if plan.ending:
        return Assessment("Succeeded" if plan.succeeded else "Failed", plan.ending)
    if plan.suspended and not admission.vacated(view):
        message = "Saving a checkpoint and freeing the pods."
        return Assessment(old.phase, explain(Reason.SUSPENDING, message))
    if plan.suspended:
        message = f"{_stop_message(view)}Set spec.suspend to false to resume."
        if old.phase == "Suspended" and not view.report:
            message = old.message
        return Assessment("Suspended", explain(Reason.SUSPENDED, message))
    if plan.failed_edit:
        return Assessment("Pending", plan.failed_edit, trouble=True)
    if plan.no_room:
        return Assessment("Pending", plan.no_room, trouble=True)
    if plan.retry_time:
        message = old.message if old.retry_time == plan.retry_time else _release_message(view, plan)
        return Assessment("Pending", explain(Reason.PODS_RELEASED, message), trouble=True)
    if plan.queued:
        return _queued(view, plan.queued)
    return _active(view, plan)


def _queued(view: JobView, why: Notice) -> Assessment:
    if not admission.vacated(view):
        message = f"{why.message} The job saves a checkpoint, frees its pods and queues again."
        return Assessment(view.job.status.phase, explain(why.reason, message), True, True)
    blocker = view.refusal or (why if why.reason == Reason.INADMISSIBLE else None)
    return Assessment("Pending", blocker or why, trouble=bool(blocker), progressing=not blocker)


def _stop_message(view: JobView) -> str:
    """What a stopped trainer had to say, such as that its last checkpoint failed."""
    notice = view.notice if view.report and view.report.state == "Stopped" else None
    return f"The trainer said: {notice.message.rstrip('.')}. " if notice else ""


def _release_message(view: JobView, plan: Plan) -> str:
    cause = diagnosis.of_trainer(view) or next(iter(diagnosis.of_roles(view).values()), None)
    return (
        f"The job could not have all the pods that it needs, so it released them all until "
        f"{plan.retry_time:%Y-%m-%d %H:%M:%S} UTC. {(cause or view.job.status).message}"
    ).strip()


def _active(view: JobView, plan: Plan) -> Assessment:
    """Assesses a job that should have pods: first what blocks it, then what only hinders it."""
    old, report, refusal = view.job.status, view.report, view.refusal
    end = plan.exit if not view.leader_job or not plan.launch or refusal else None
    unchanged = old.phase == "Running" and old.attempt == view.attempt
    running = not end and (report.state != "Starting" if report else unchanged)
    phase: Phase = "Running" if running else "Starting" if placement.scheduled(view) else "Pending"

    problems = diagnosis.of_roles(view)
    outages = (why for role, why in problems.items() if not view.ready(role))
    alarming = end and (end.may_be_crash or restart.disruptions(view, end) > 1)
    blocker = (
        (None if running else refusal)
        or (end.notice if end and alarming else None)
        or (None if end else diagnosis.of_trainer(view))
        or (next(outages, None) if view.needs_replicas else None)
        or (None if end else stalls.of_run(view))
    )
    if blocker:
        return Assessment(phase, blocker, trouble=True)
    pods = next(iter(problems.values()), None)
    if hindrance := refusal or rolling_update.refusal(view) or pods or stalls.warning(view):
        return Assessment(phase, hindrance, trouble=True, progressing=True)
    if running:
        doing = stalls.before_first_step(view) or stalls.evaluating(view)
        notice = doing or admission.shortfall(view) or explain(Reason.TRAINING)
    elif end:
        message = f"{end.notice.message} {_stop_message(view)}Another will follow."
        notice = explain(Reason.RESTARTING, message)
    elif phase == "Pending":
        notice = explain(Reason.SCHEDULING, "Waiting for the pods to be placed.")
    else:
        notice = view.notice or explain(Reason.STARTING, "Pulling images and starting the pods.")
    return Assessment(phase, notice, progressing=True)
