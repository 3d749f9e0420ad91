"""Fills in a job's next status: its figures, its times and its conditions."""

from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.api.status import (
    ChatStatus,
    Condition,
    InferenceStatus,
    OutputStatus,
    Progress,
    Status,
    TeacherStatus,
    WarmStartStatus,
)
from rljob.api.wire import Notice
from rljob_operator.builders import network, storage
from rljob_operator.job import steps_made
from rljob_operator.objects import SERVERS
from rljob_operator.plan import Plan
from rljob_operator.policies import (
    admission,
    autoscale,
    edits,
    evictions,
    placement,
    restart,
    rolling_update,
)
from rljob_operator.status import queueing, stalls, submitter, usage
from rljob_operator.status.phase import Assessment
from rljob_operator.view import JobView, explain

MAX_MESSAGE = 4096


def next_status(view: JobView, plan: Plan, state: Assessment) -> Status:
    job, old, now = view.job, view.job.status, view.now.replace(microsecond=0)
    progress = _newest_progress(view)
    new = old.model_copy(update={name: getattr(progress, name) for name in Progress.model_fields})
    new.warm_start = _warm_start(view, progress)
    new.progress = old.progress if job.finished else _steps_shown(job.spec, new)
    new.inference = _inference(view, plan)
    new.autoscale = autoscale.next_status(view, runs=plan.runs)
    if job.spec.own_teacher:
        kl = progress.teacher.kl if progress.teacher else None
        new.teacher = TeacherStatus(kl=kl, ready=view.ready("teacher"))
    new.observed_generation = job.generation
    new.phase, new.message = state.phase, state.notice.message[:MAX_MESSAGE]
    new.attempt, new.restarts = view.attempt, restart.restarts(view)
    new.edits = edits.next_status(view, new, has_failed=bool(plan.failed_edit))
    if plan.failed_edit and new.edits:
        new.restarts = new.edits.restarts
    new.evictions = evictions.next_status(view)
    new.retry_time = plan.retry_time
    stopped = plan.ending or plan.suspended
    new.release = None if stopped else placement.release(view, plan.retry_time)
    new.admission = queueing.next_status(view, plan)
    new.start_time = None if plan.suspended or plan.queued else old.start_time or now
    new.submitter = old.submitter or submitter.of(job)
    new.chat = None
    if view.attempt:
        new.images, new.output = job.images, OutputStatus(location=storage.location(job))
    if job.spec.storage.url and view.leader_job:
        new.service_account = view.leader_job.service_account
    if plan.runs and view.attempt:
        new.chat = ChatStatus(url=network.chat_url(job), secret_name=job.secret)
    if not plan.runs:
        new.agent = None
    if plan.ending:
        new.completion_time = old.completion_time or now
    elif not plan.runs:
        new.throughput = None
    began = new.phase == "Running" != old.phase
    if steps_made(new) != steps_made(old) or began or stalls.clock_restarts(view):
        new.last_step_time = now

    new.conditions = []
    for kind, (holds, notice) in _conditions(view, plan, state).items():
        same = job.condition(kind).status == str(holds)
        condition = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=notice.reason,
            message=notice.message[:MAX_MESSAGE],
            last_transition_time=job.seen.since(kind) if same else now,
            observed_generation=job.generation,
        )
        new.conditions.append(condition)
    new.usage = usage.next_usage(view, now, is_written=new != old)
    return new


def _newest_progress(view: JobView) -> Progress:
    shown, report = view.job.status, view.report
    if view.job.finished:
        return shown
    # An attempt reports step 0 until it has read its checkpoint.
    if report and (report.state in ("Running", "Succeeded") or report.progress.step):
        return report.progress
    if report and steps_made(report.progress) and not shown.step:  # in or just after a warm start
        return report.progress
    # The pass that first sees an attempt's end may already start the next.
    previous = view.final_report(view.attempt - 1)
    return max(shown, previous.progress, key=_saved_step) if previous else shown


def _saved_step(progress: Progress) -> tuple[int, int]:
    supervised = progress.warm_start.step if progress.warm_start else 0
    return progress.checkpoint.step if progress.checkpoint else 0, supervised


def _warm_start(view: JobView, progress: Progress) -> WarmStartStatus | None:
    """The newest word on the warm start. It records that the replicas were asked for."""
    reported = view.report.progress.warm_start if view.report else None
    known = progress.warm_start or view.job.status.warm_start or reported
    return known and known.model_copy(update={"replicas_wanted": view.wants_replicas})


def _steps_shown(spec: Spec, status: Status) -> str:
    supervised = status.warm_start.step if status.warm_start else 0
    wanted = spec.warm_start.steps if spec.warm_start else 0
    if wanted and not status.step and (supervised < wanted or not spec.training.steps):
        return f"warm start {supervised}/{wanted}"
    return f"{status.step}/{spec.training.steps}"


def _inference(view: JobView, plan: Plan) -> InferenceStatus:
    job, ready = view.job, view.ready("inference")
    names = {pod.name for pod in view.live("inference")}
    known = view.report.progress.inference.pods if view.report else []
    return InferenceStatus(
        replicas=len(names),
        ready=ready,
        summary=f"{ready}/{view.wanted('inference')}" if plan.runs else "0/0",
        selector=",".join(f"{key}={value}" for key, value in job.labels("inference").items()),
        pods=[pod for pod in known if pod.name in names],
    )


def _conditions(view: JobView, plan: Plan, state: Assessment) -> dict[str, tuple[bool, Notice]]:
    """For each condition, whether it holds, and why."""
    notice, brief = state.notice, explain(state.notice.reason)
    scheduled = plan.runs and placement.scheduled(view)
    well = plan.runs and state.phase == "Running" and not state.trouble
    servers = (role for role in view.job.replicas if role in SERVERS)
    short = well and any(view.ready(role) < view.needed(role) for role in servers)
    idle = None if rolling_update.was_applied(view) else explain(Reason.NOT_RUNNING)
    pending = (view.refusal or rolling_update.unapplied(view)) if plan.runs else idle
    if plan.runs and idle and not pending:
        pending = admission.shortfall(view)
    unapplied = plan.failed_edit or rolling_update.refusal(view) or pending
    suspension = brief if plan.suspended else explain(Reason.ACTIVE)
    return {
        "Scheduled": (scheduled, explain(Reason.SCHEDULED) if scheduled else brief),
        "Ready": (well and not short, explain(Reason.REPLICAS_STARTING) if short else notice),
        "Progressing": (state.progressing, brief if state.progressing else notice),
        "SettingsApplied": (not unapplied, unapplied or explain(Reason.APPLIED)),
        "Suspended": (state.phase == "Suspended", suspension),
        **({"Complete" if plan.succeeded else "Failed": (True, notice)} if plan.ending else {}),
    }
