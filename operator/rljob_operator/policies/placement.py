"""A job that holds GPUs, yet cannot train for want of a pod, lets go and tries again later."""

import zlib
from datetime import datetime, timedelta

from rljob_operator.view import JobView


def scheduled(view: JobView) -> bool:
    """All of the trainer's pods and one replica are enough to train."""
    leader = view.trainer
    if not leader or not leader.placed:
        return False
    whole = 1 + sum(pod.placed for pod in view.workers) >= leader.layout.get("replicas", 1)
    return whole and any(pod.placed for pod in view.pods("inference"))


def retry_time(view: JobView) -> datetime | None:
    """Until when the job is to have no pods."""
    job, timeout = view.job, view.job.config.placement_timeout_seconds
    edited = job.status.observed_generation != job.generation
    if job.status.retry_time and not edited and not view.reached(job.status.retry_time):
        return job.status.retry_time
    before = job.condition("Scheduled")
    holding = [pod for pod in view.pods() if pod.placed and not pod.over and not pod.deleting]
    if not timeout or not holding or scheduled(view) or not before or before.status == "True":
        return None
    since = max(before.last_transition_time, min(pod.since("PodScheduled") for pod in holding))
    # Two jobs that block each other must neither let go, nor come back, at the same moment.
    patience = timeout * (1 + zlib.crc32(f"{job.uid}/{view.attempt}".encode()) / 2**33)
    if not view.reached(since, patience):
        return None
    return (view.now + timedelta(seconds=2 * patience)).replace(microsecond=0)
