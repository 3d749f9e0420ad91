"""`submit --replace`: takes a job out of the way of a new one, and keeps its results."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Iterator, Sequence

from rljob.api.spec import Spec
from rljob.cli.cluster.inventory import record_of
from rljob.cli.cluster.kubectl import CLAIMS, Cluster, ClusterJob, Object
from rljob.cli.cluster.submission import DRY_RUN, SHIP, Submission
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError
from rljob.store.identity import check_continues

SAVE_SECONDS = 30 * 60
"""Well over a trainer's usual grace period, and the time in which a lost node is given up."""
DELETE_SECONDS = 120
POLL_SECONDS = 0.5


def check_replacement(cluster: Cluster, old: ClusterJob, new: Submission) -> None:
    """Raise what replacing `old` would, and write nothing."""
    try:
        cluster.call(
            "create", "--filename=-", "--output=json", "--save-config", DRY_RUN, body=new.body
        )
    except TransientError as error:
        if "already exists" not in error.message:  # which is the last that the server checks
            raise
    for body in filter(None, (new.config_map, record_of(old, None))):
        cluster.call(*SHIP, DRY_RUN, body=body)
    cluster.delete("rljobs", old.body, dry_run=True)


def check_heirs(specs: Sequence[Spec], olds: Sequence[ClusterJob]) -> None:
    """Refuse a new job that is to resume from one that is replaced, and could not."""
    for spec, old in itertools.product(specs, olds):
        status, origin = old.status, (spec.checkpoint.resume_from or "").rstrip("/")
        if not status.output or origin != status.output.location:
            continue
        if old.is_at_rest and not status.checkpoint:
            message = f"checkpoint.resumeFrom: {old.name} has no checkpoint to resume from"
            raise JobError(Reason.INVALID_RESUME, message)
        saved = status.checkpoint if old.is_at_rest else None
        check_continues(spec, old.spec, saved.step if saved else status.step)


def with_own_code(cluster: Cluster, old: ClusterJob, new: Submission) -> Submission:
    """Ship a copy of the old job's archive, which goes with that job, if the new one names it."""
    if new.config_map or not (archive := _archive_of(cluster, old, new)):
        return new
    metadata = {key: archive["metadata"][key] for key in ("name", "labels")}
    return dataclasses.replace(new, config_map=archive | {"metadata": metadata})


@contextlib.contextmanager
def stopped(cluster: Cluster, jobs: Sequence[ClusterJob]) -> Iterator[list[ClusterJob]]:
    """Let the jobs save and stop, and yield them as they then are. After an error, they go on."""
    with contextlib.ExitStack() as undo:
        for job in jobs:
            if not job.status.finished and not job.body["spec"].get("suspend"):
                undo.callback(_resume, cluster, job)
                _set_suspend(cluster, job, suspend=True)
                print(f"Waiting for {job.name} to save and stop")
        yield [_wait_until_stopped(cluster, job) for job in jobs]
        undo.pop_all()


def retire(cluster: Cluster, old: ClusterJob, new: Submission) -> None:
    """Record and delete a stopped job, and wait until the new one can take its names."""
    if has_results := old.status.output and old.status.attempt:
        cluster.call(*SHIP, body=record_of(old, cluster.get(CLAIMS, old.run_id)))
    archive = _archive_of(cluster, old, new)
    cluster.delete("rljobs", old.body)
    if archive:  # or else the garbage collector could take it from under the new job
        cluster.delete("configmaps", archive)
    if has_results:
        print(
            f"The old {old.name} is now {old.run_id}. Its results stay, at step {old.status.step}"
        )
    deadline = time.monotonic() + DELETE_SECONDS
    while _latest(cluster, old):
        if time.monotonic() > deadline:
            message = f"a finalizer holds the old {old.name}. Submit again once it has gone"
            raise JobError(Reason.DELETING, message)
        time.sleep(POLL_SECONDS)


def _archive_of(cluster: Cluster, old: ClusterJob, new: Submission) -> Object | None:
    """The ConfigMap that the new job names, if the old job owns it."""
    found = cluster.get("configmaps", name) if (name := code_of(new.body)) else None
    owners = found["metadata"].get("ownerReferences", ()) if found else ()
    return found if any(owner["uid"] == old.metadata["uid"] for owner in owners) else None


def code_of(job: Object) -> str | None:
    return dict(job["spec"].get("code") or {}).get("configMap")


def _set_suspend(cluster: Cluster, job: ClusterJob, *, suspend: bool) -> None:
    patch = json.dumps({"metadata": {"uid": job.metadata["uid"]}, "spec": {"suspend": suspend}})
    cluster.call("patch", "rljobs", job.name, "--type=merge", "--output=json", f"--patch={patch}")


def _resume(cluster: Cluster, job: ClusterJob) -> None:
    try:
        if _latest(cluster, job):
            _set_suspend(cluster, job, suspend=False)
            print(f"{job.name} was not replaced, and goes on")
    except ClassifiedError:
        print(f"{job.name} was not replaced. If it is suspended, set spec.suspend to false")


def _wait_until_stopped(cluster: Cluster, job: ClusterJob) -> ClusterJob:
    deadline = time.monotonic() + SAVE_SECONDS
    while latest := _latest(cluster, job):  # with a time to live, it goes as it finishes
        job = latest
        if job.is_at_rest or not job.status.attempt:
            break
        if time.monotonic() > deadline:
            message = f"{job.name} has not stopped in {SAVE_SECONDS // 60} minutes"
            raise JobError(Reason.TIMEOUT, f"{message}. {job.status.message}")
        time.sleep(POLL_SECONDS)
    return job


def _latest(cluster: Cluster, job: ClusterJob) -> ClusterJob | None:
    body = cluster.get("rljobs", job.name)
    return ClusterJob(body) if body and body["metadata"]["uid"] == job.metadata["uid"] else None
