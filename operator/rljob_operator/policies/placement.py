"""Releases a job that holds GPUs yet cannot train for want of a pod, to try again later."""

import zlib
from datetime import datetime, timedelta

from rljob_operator.objects import SERVERS
from rljob_operator.view import JobView


def scheduled(view: JobView) -> bool:
    """Whether enough pods have a node to train: the trainer's, and one of each other role."""
    leader, workers = view.leader, sum(pod.placed for pod in view.workers)
    whole = leader is not None and leader.placed and workers >= leader.worker_count
    return whole and all(_has_node(view, role) for role in view.job.replicas if view.needs_replicas)


def _has_node(view: JobView, role: str) -> bool:
    # A StatefulSet replaces a pod only once it has gone, so one that is going still counts.
    pods = view.pods(role) if role in SERVERS else view.live(role)
    return any(pod.placed for pod in pods)


def retry_time(view: JobView) -> datetime | None:
    """Until when the job is to have no pods."""
    job, timeout = view.job, view.job.config.placement_timeout_seconds
    edited = job.status.observed_generation != job.generation
    if job.status.retry_time and not edited and not view.reached(job.status.retry_time):
        return job.status.retry_time
    holding = [pod for pod in view.model_pods if not pod.deleting]
    waited = job.condition("Scheduled").status == "False"
    if not (timeout and holding and waited) or scheduled(view):
        return None
    since = max(job.seen.since("Scheduled"), min(pod.since("PodScheduled") for pod in holding))
    # Two jobs that block each other must neither let go, nor come back, at the same moment.
    patience = timeout * (1 + zlib.crc32(f"{job.uid}/{view.attempt}".encode()) / 2**33)
    if not view.reached(since, patience):
        return None
    return (view.now + timedelta(seconds=2 * patience)).replace(microsecond=0)
