"""Events, which mark transitions only."""

import hashlib
from collections.abc import Iterator

from rljob.api.status import Status
from rljob.api.wire import Notice
from rljob_operator.objects import Object
from rljob_operator.plan import Plan
from rljob_operator.status.phase import Assessment
from rljob_operator.view import JobView


def transitions(view: JobView, plan: Plan, assessment: Assessment, new: Status) -> Iterator[Object]:
    old, notice = view.job.status, assessment.notice
    version = f"{new.observed_generation}/{view.now}"
    if new.attempt != old.attempt:
        cause = f" {plan.exit.notice.message}" if plan.exit else ""
        started = Notice(reason="Started", message=f"Started attempt {new.attempt}.{cause}")
        yield _event(view, started, new.restarts > old.restarts, version)
    if new.phase != old.phase and new.phase not in ("Pending", "Starting"):
        failed = new.phase == "Failed"
        message = notice.message if failed else f"{new.phase} at step {new.progress}."
        reason = notice.reason if failed else new.phase
        yield _event(view, Notice(reason=reason, message=message), failed, version)
    before = view.job.condition("Ready")
    if assessment.trouble and not (before and before.reason == notice.reason):
        yield _event(view, notice, True, version)


def warnings(view: JobView) -> list[Object]:
    """Named by their content, so that each exists once however often it is reported."""
    report = view.report
    return [_event(view, notice, True, "") for notice in (report.warnings if report else [])]


def _event(view: JobView, notice: Notice, warning: bool, version: str) -> Object:
    job, time = view.job, f"{view.now:%Y-%m-%dT%H:%M:%SZ}"
    identity = f"{job.uid}/{notice.reason}/{notice.message}/{version}"
    name = f"{job.name}.{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": job.namespace},
        "involvedObject": job.reference | {"namespace": job.namespace},
        "type": "Warning" if warning else "Normal",
        "reason": notice.reason[:128],
        "message": notice.message[:1024],
        "source": {"component": "rljob"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
