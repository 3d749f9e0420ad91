"""A job's next status."""

from rljob.api.status import (
    ChatStatus,
    Condition,
    InferenceStatus,
    OutputStatus,
    Progress,
    Status,
)
from rljob.api.wire import Notice
from rljob_operator.builders import network, storage
from rljob_operator.plan import Plan
from rljob_operator.policies import placement, restart, rolling_update
from rljob_operator.status.phase import Assessment
from rljob_operator.view import JobView

MAX_MESSAGE = 4096


def next_status(
    view: JobView, plan: Plan, assessment: Assessment, refusal: Notice | None
) -> Status:
    job, old, now = view.job, view.job.status, view.now.replace(microsecond=0)
    progress = _progress(view, plan)
    new = old.model_copy(update={name: getattr(progress, name) for name in Progress.model_fields})
    new.observed_generation = job.generation
    new.phase, new.message = assessment.phase, assessment.notice.message[:MAX_MESSAGE]
    new.attempt, new.restarts = view.attempt, restart.restarts(view)
    new.retry_time = plan.retry_time
    new.start_time = None if plan.suspended else old.start_time or now
    new.chat = None
    if view.attempt:
        new.images = job.images
        new.output = OutputStatus(location=storage.location(job))
    if plan.runs and view.attempt:
        new.chat = ChatStatus(url=network.chat_url(job), secret_name=job.secret)
    if plan.ending:
        new.completion_time = old.completion_time or now
    if new.step != old.step or new.phase == "Running" != old.phase:
        new.last_step_time = now

    new.conditions = []
    for kind, (holds, notice) in _conditions(view, plan, assessment, refusal).items():
        before = job.condition(kind)
        same = before and before.status == str(holds)
        condition = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=notice.reason,
            message=notice.message[:MAX_MESSAGE],
            last_transition_time=before.last_transition_time if before and same else now,
            observed_generation=job.generation,
        )
        new.conditions.append(condition)
    return new


def _newest(view: JobView) -> Progress:
    shown, report = view.job.status, view.report
    if view.job.finished:
        return shown
    # An attempt reports step 0 until it has read its checkpoint.
    if report and (report.state == "Running" or report.progress.step):
        return report.progress
    previous = view.previous_report
    return previous.progress if previous and _saved(previous.progress) > _saved(shown) else shown


def _saved(progress: Progress) -> int:
    return progress.checkpoint.step if progress.checkpoint else 0


def _progress(view: JobView, plan: Plan) -> Progress:
    job, report = view.job, view.report
    progress = _newest(view).model_copy()
    share = f"{progress.step}/{job.spec.training.steps}"
    progress.progress = job.status.progress if job.finished else share
    if not plan.runs and not plan.ending:
        progress.throughput = None
    names, ready = {pod.name for pod in view.replicas}, sum(pod.ready for pod in view.replicas)
    known = report.progress.inference.pods if report else []
    progress.inference = InferenceStatus(
        replicas=len(names),
        ready=ready,
        summary=f"{ready}/{job.spec.inference.replicas}" if plan.runs else "0/0",
        selector=",".join(f"{key}={value}" for key, value in job.labels("inference").items()),
        pods=[pod for pod in known if pod.name in names],
    )
    return progress


def _conditions(
    view: JobView, plan: Plan, assessment: Assessment, refusal: Notice | None
) -> dict[str, tuple[bool, Notice]]:
    def word(reason: str) -> Notice:
        return Notice(reason=reason, message="")

    notice, brief = assessment.notice, word(assessment.notice.reason)
    scheduled = plan.runs and placement.scheduled(view)
    well = plan.runs and assessment.phase == "Running" and not assessment.trouble
    short = sum(pod.ready for pod in view.replicas) < view.job.spec.inference.replicas
    unapplied = rolling_update.refusal(view) or refusal or rolling_update.unapplied(view)
    if not plan.runs:
        idle = None if rolling_update.was_applied(view) else word("NotRunning")
        unapplied = rolling_update.refusal(view) or idle
    result = {
        "Scheduled": (scheduled, word("Scheduled") if scheduled else brief),
        "Ready": (well and not short, word("ReplicasStarting") if well and short else notice),
        "Progressing": (assessment.progressing, brief if assessment.progressing else notice),
        "SettingsApplied": (not unapplied, unapplied or word("Applied")),
        "Suspended": (assessment.phase == "Suspended", brief if plan.suspended else word("Active")),
    }
    if plan.ending:
        result["Complete" if plan.ending.succeeded else "Failed"] = (True, notice)
    return result
