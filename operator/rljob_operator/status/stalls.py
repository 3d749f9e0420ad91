"""What holds up a trainer that runs, going by its reports."""

from rljob.api.reasons import Reason, Severity
from rljob.api.status import Progress, WarmStartStatus
from rljob.api.wire import COORDINATOR_PORT, Notice, Report
from rljob_operator.job import steps_made
from rljob_operator.objects import Pod
from rljob_operator.view import JobView, explain

SILENCE_SECONDS = 10
START_PATIENCE = 3  # times a stall, since a download may be long
HOLD_A_START_UP = (
    Reason.ADAPTER_LOAD_FAILING,
    Reason.LEARNER_STUCK,
    Reason.MODEL_DOWNLOAD_FAILING,
    Reason.SOURCE_UNAVAILABLE,
    Reason.STORAGE_FAILING,
)
AWAITED: dict[str, str] = {Reason.NO_SANDBOXES: "sandbox", Reason.TEACHER_UNAVAILABLE: "teacher"}
"""The role whose pods a trainer waits for, by the reason that it then gives."""


def warning(view: JobView) -> Notice | None:
    """What is wrong with a run that still makes steps."""
    return view.notice if view.notice and view.notice.severity is Severity.WARNING else None


def evaluating(view: JobView) -> Notice | None:
    """The trainer's word that an evaluation has the only replica. It is no trouble."""
    return view.notice if view.notice and view.notice.reason == Reason.EVALUATING else None


def clock_restarts(view: JobView) -> bool:
    """Whether `lastStepTime` is to move up, so that a stall counts from the end of an evaluation.

    It does so only now and then, as each time is a write of the status.
    """
    last, seconds = view.job.status.last_step_time, view.job.config.stall_seconds / 10
    return bool(last and evaluating(view) and view.reached(last, seconds))


def before_first_step(view: JobView) -> Notice | None:
    """The trainer's word on a warm start, or on the start-up that follows one. It is no trouble."""
    notice = view.notice
    return notice if notice and (notice.reason == Reason.WARM_START or _starts_up(view)) else None


def _starts_up(view: JobView) -> bool:
    """Whether the job is between its warm start and step 1, and so waits as others do at first."""
    report, notice = view.report, view.notice
    if not (view.job.spec.warm_start and view.needs_replicas and report) or report.progress.step:
        return False
    if not notice or notice.severity is not Severity.ERROR or notice.reason == Reason.NO_REPLICAS:
        return True
    pods = view.pods(role) if (role := AWAITED.get(notice.reason)) else []
    return bool(pods) and not any(pod.ready for pod in pods)


def of_run(view: JobView) -> Notice | None:
    """What keeps a running trainer from making steps."""
    poll, pod, report = view.poll, view.leader, view.report
    if pod and poll.silent_since and (pod.ready or poll.report):
        since = max(poll.silent_since, pod.since("Ready")) if pod.ready else poll.silent_since
        if view.reached(since, SILENCE_SECONDS):
            message = (
                f"The operator gets no report from pod {pod.name} ({poll.error}), so this "
                f"status may be old. Check that it can reach the pod's port {COORDINATOR_PORT}."
            )
            return explain(Reason.TRAINER_UNREACHABLE, message)
    if pod and report and (report.state == "Starting" or _starts_up(view)):
        return _slow_start(view, pod, report.notice)
    if report and report.state == "Running" and not evaluating(view):
        goes_on = before_first_step(view) or warning(view) or not report.notice
        return _stall(view, report) if goes_on else report.notice
    return None


def _slow_start(view: JobView, pod: Pod, notice: Notice | None) -> Notice | None:
    if notice and notice.reason in HOLD_A_START_UP:
        return notice
    if notice and notice.reason == Reason.DOWNLOADING_MODEL:
        return None  # it shows its own progress, and may take hours
    since = pod.since("Ready")
    if view.job.spec.warm_start:  # the replicas start only at its end
        since = max(since, view.job.status.last_step_time or since)
    if not view.reached(since, START_PATIENCE * view.job.config.stall_seconds):
        return None
    doing = notice.message if notice else "the trainer gives no reason"
    message = f"The job is slow to start: {doing}. See the trainer's and replicas' logs."
    return explain(Reason.STALLED, message)


def _stall(view: JobView, report: Report) -> Notice | None:
    job, progress = view.job, report.progress
    if not (job.spec.training.steps or _supervising(progress)):
        return None  # it only evaluates
    same_step = job.status.phase == "Running" and steps_made(progress) == steps_made(job.status)
    last = (same_step and job.status.last_step_time) or view.now
    if not view.reached(last, max(job.config.stall_seconds, 10 * _step_seconds(progress))):
        return None
    message = (
        f"No step has finished since {last:%Y-%m-%d %H:%M:%S} UTC. Look for slow rewards "
        f"or a stuck learner with `kubectl logs job/{job.name}-trainer-{view.attempt}`."
    )
    return explain(Reason.STALLED, message)


def _supervising(progress: Progress) -> WarmStartStatus | None:
    """The warm start, if it is under way. A run that continues another's RL leaves it out."""
    warm_start = progress.warm_start
    return warm_start if warm_start and not (warm_start.done or progress.step) else None


def _step_seconds(progress: Progress) -> float:
    """The present pace, or 0 if it is not known."""
    if warm_start := _supervising(progress):
        return (warm_start.seconds_remaining or 0) / (warm_start.steps - warm_start.step)
    return progress.throughput.step_seconds if progress.throughput else 0
