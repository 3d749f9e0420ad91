"""Keeps a job from making any pods while a ResourceQuota has no room for the essential ones.

The jobs of a namespace take their turns by age. Each works out what those before it will take, so
none needs a lock. Quotas with scopes, and what a LimitRange adds, show only when a pod is refused.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from rljob.api.reasons import Reason
from rljob.api.wire import Notice
from rljob_operator.builders import demand
from rljob_operator.builders.demand import Amounts
from rljob_operator.policies import gang
from rljob_operator.view import JobView, explain

LAG_SECONDS = 10
"""How long a new pod may be missing from what we have seen of a quota's use."""
ABOUT_TO_START = (Reason.POD_REFUSED, Reason.PODS_RELEASED, Reason.SUSPENDED)


class Bound(NamedTuple):
    """What one quota allows of one resource, in thousandths."""

    quota: str
    resource: str
    hard: int
    used: int


def bounds(view: JobView) -> Iterator[Bound]:
    for quota in sorted(view.surroundings.quotas, key=lambda quota: quota.name):
        if not (quota.spec.get("scopes") or quota.spec.get("scopeSelector")):
            used = demand.parse(quota.status.get("used", {}))
            for resource, hard in sorted(demand.parse(quota.status.get("hard", {})).items()):
                yield Bound(quota.name, resource, hard, used[resource])


def never_fits(view: JobView) -> Notice | None:
    """Why a job that has no pods could not have them even if it were alone."""
    if not view.surroundings.quotas or _has_started(view):
        return None
    needed = demand.of_pods(view.job, essential(view))
    too_low = next((each for each in bounds(view) if needed[each.resource] > each.hard), None)
    remedy = "Raise the quota, or change the job's resources to fit it"
    return _explain(too_low, needed, remedy) if too_low else None


def shortage(view: JobView) -> Notice | None:
    """Why a job that has no pods must not make any until others have ended."""
    if not view.surroundings.quotas or _has_started(view):
        return None
    needed = demand.of_pods(view.job, essential(view))
    limits = [bound for bound in bounds(view) if needed[bound.resource]]
    full = _exceeded(limits, needed)
    if limits and not full:
        full = _exceeded(_after_the_others(view, limits), needed)
    remedy = "Other pods have the rest, so it starts when they end. Raise the quota to start it now"
    return _explain(full, needed, remedy) if full else None


def _explain(bound: Bound, needed: Amounts, remedy: str) -> Notice:
    message = (
        f"The job has no pods, as they would have exceeded quota: {bound.quota}. It needs "
        f"{demand.quantity(needed[bound.resource])} of {bound.resource}, and the quota allows "
        f"{demand.quantity(bound.hard)}. {remedy}."
    )
    return explain(Reason.POD_REFUSED, message)


def essential(view: JobView) -> Counter[str]:
    """The pods of each role that a job needs to reach its end. A gang starts only as a whole."""
    job, whole = view.job, gang.of(view)
    counts = Counter(trainer=1, worker=job.spec.trainer.replicas - 1)
    if job.spec.samples:
        counts.update({role: gang.size(view, role) if whole else 1 for role in job.replicas})
    return counts


def _has_started(view: JobView) -> bool:
    owners = [view.leader_job, *map(view.workload, view.job.replicas)]
    return any(owner and not owner.deleting for owner in owners)


def _exceeded(limits: list[Bound], more: Amounts) -> Bound | None:
    asked = (bound for bound in limits if more[bound.resource])
    return next((each for each in asked if each.used + more[each.resource] > each.hard), None)


def _taking(limits: list[Bound], more: Amounts) -> list[Bound]:
    return [bound._replace(used=bound.used + more[bound.resource]) for bound in limits]


def _after_the_others(view: JobView, limits: list[Bound]) -> list[Bound]:
    """The limits once the jobs that have started, and the older ones that fit, have their pods."""
    neighbours = view.surroundings.neighbours(view)
    ages = ((view.now - pod.created).total_seconds() for one in neighbours for pod in one.pods())
    if any(age < LAG_SECONDS for age in ages):
        seen = sum((demand.of_pods(one.job, _existing(one)) for one in neighbours), Amounts())
        limits = [each._replace(used=max(each.used, seen[each.resource])) for each in limits]
    place = [one.job.uid for one in neighbours].index(view.job.uid)
    waiting = (one for one in neighbours[:place] if not _has_started(one))
    for one in filter(_wants_pods, [*filter(_has_started, neighbours), *waiting]):
        existing, needed = _existing(one), essential(one)
        if _exceeded(limits, lacking := demand.of_pods(one.job, needed - existing)):
            continue
        limits = _taking(limits, lacking)
        wanted = Counter({role: one.wanted(role) for role in one.job.replicas})
        for role, count in (wanted - (existing | needed)).items():
            pod = demand.of_pods(one.job, {role: 1})
            for _ in range(count):
                limits = limits if _exceeded(limits, pod) else _taking(limits, pod)
    return limits


def _existing(view: JobView) -> Counter[str]:
    return Counter(str(pod.role) for pod in view.pods() if not pod.over)


def _wants_pods(view: JobView) -> bool:
    """Whether a job would make the pods that it lacks, if there were room."""
    job, state = view.job, view.job.condition("Progressing")
    if job.spec.suspend or (job.status.retry_time and job.status.retry_time > view.now):
        return False
    if _has_started(view):
        return state.reason != Reason.POD_REFUSED or "quota" in state.message
    return not job.seen.status or state.reason in ABOUT_TO_START


def refuses(view: JobView, role: str, since: datetime) -> bool:
    """Whether a quota has refused one of a role's pods, at `since` or later."""
    owner = {"trainer": view.leader_job, "worker": view.worker_job}.get(role) or view.workload(role)
    if owner is None:
        return False
    events = (each for each in view.warnings.get(owner.uid, []) if each.reason == "FailedCreate")
    errors = [each.message for each in events if each.time >= since.replace(microsecond=0)]
    errors.append(owner.condition("ReplicaFailure").message)  # a Deployment has no such events
    return any("exceeded quota" in error or "failed quota" in error for error in errors)
