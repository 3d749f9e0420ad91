"""Which children to delete, and which pods Kubernetes would never replace by itself."""

from dataclasses import dataclass
from datetime import datetime

from rljob_operator.builders import inference
from rljob_operator.objects import JobObject, dig, moment
from rljob_operator.plan import Plan
from rljob_operator.policies.pod_exit import SETTLE_SECONDS
from rljob_operator.view import JobView

LOST_SECONDS = 10


@dataclass(frozen=True)
class Delete:
    child: JobObject
    force: bool = False


def deletions(view: JobView, plan: Plan) -> list[Delete]:
    unwanted = [*_leader_jobs(view, plan), *_workers(view, plan)]
    unwanted += view.all("Service") if plan.ending else []
    unwanted += _broken_replicas(view) if plan.runs else view.all("StatefulSet")
    unwanted += [p for p in view.pods() if not p.metadata.get("ownerReferences") and not p.over]
    gentle = [Delete(child) for child in unwanted if not child.deleting]
    return gentle + [Delete(pod, force=True) for pod in _lost(view)]


def _leader_jobs(view: JobView, plan: Plan) -> list[JobObject]:
    trains = plan.runs and not (plan.stop_trainer or plan.stop_leader)
    in_use = trains or bool(plan.ending and _is_winding_down(view))
    return _unwanted(view, plan, "trainer", in_use=in_use)


def _workers(view: JobView, plan: Plan) -> list[JobObject]:
    """A Job that stays for the log of one worker must not keep the others."""
    if plan.ending and plan.ending.succeeded:
        return [job for job in view.all("Job") if job.role == "worker"]
    in_use = plan.runs and not plan.stop_trainer
    jobs = _unwanted(view, plan, "worker", in_use=in_use)
    spared = {job.attempt for job in view.all("Job") if job.role == "worker" and job not in jobs}
    spared -= {view.attempt} if in_use else set()
    return jobs + [pod for pod in view.pods("worker") if pod.attempt in spared and not pod.over]


def _unwanted(view: JobView, plan: Plan, role: str, *, in_use: bool) -> list[JobObject]:
    """The newest pod that has ended is kept for its logs. It holds nothing."""
    ended = {pod.attempt for pod in view.pods(role) if pod.over and not pod.deleting}
    keep = {max(ended, default=None)}
    if in_use:
        keep.add(view.attempt)
    elif not plan.ending:
        keep.discard(view.attempt)  # else its exit would be judged when the job resumes
    return [job for job in view.all("Job") if job.role == role and job.attempt not in keep]


def _is_winding_down(view: JobView) -> bool:
    """A pod's phase lags its container. Only another container keeps it running for long."""
    end = view.trainer.state("trainer", "terminated") if view.trainer else None
    finished = moment(dig(end, "finishedAt"))
    return finished is not None and not view.reached(finished, SETTLE_SECONDS)


def _broken_replicas(view: JobView) -> list[JobObject]:
    """A rolling update waits for a broken pod, even when the update is what would mend it."""
    owner, revision = view.stateful_set, inference.revision(view.job)
    if not owner or owner.revision != revision:
        return []
    if owner.status.get("observedGeneration") != owner.metadata["generation"]:
        return []  # the pod would come back as it was
    # On a shared GPU, an old replica may hold the very memory that a new one waits for.
    shared = view.job.spec.shared_gpu
    return [pod for pod in view.replicas if pod.revision != revision and (shared or not pod.ready)]


def _lost(view: JobView) -> list[JobObject]:
    """No kubelet is left to confirm their end. Should they still run, attempts fence them out."""
    return [
        pod
        for pod in view.pods()
        if pod.deleting
        and pod.metadata.get("deletionGracePeriodSeconds")
        and view.reached(datetime.fromisoformat(pod.metadata["deletionTimestamp"]), LOST_SECONDS)
    ]
