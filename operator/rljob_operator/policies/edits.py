"""Keeps an edit from failing a job that has trained.

Some mistakes, such as a wrong flag or image, show only once the new pods run. Until a step has been
made with an edit, a failure therefore frees the pods and waits for the next edit.
"""

from rljob.api.live import Effect
from rljob.api.reasons import Reason
from rljob.api.status import EditStatus, Progress
from rljob.api.wire import Notice
from rljob_operator.builders import inference, pod, trainer
from rljob_operator.job import ManagedJob, steps_made
from rljob_operator.policies import restart, rolling_update
from rljob_operator.view import JobView, explain


def revision(job: ManagedJob) -> str:
    """A digest of the live fields that reach a pod."""
    pods = [inference.revision(job), trainer.revision(job)]
    pods += [rolling_update.revision(job, role) for role in job.replicas if role != "inference"]
    return pod.revision(job, Effect.SETTINGS, *pods, job.spec.sync.max_staleness)


def is_suspect(view: JobView) -> bool:
    """Whether a failure may be an edit's doing, even that of one that has since been undone."""
    job, leader = view.job, view.leader_job
    if not (edits := job.status.edits):
        return False
    outdated = leader and leader.revision != trainer.revision(job)
    return bool(revision(job) != edits.proven or edits.untried or outdated)


def failed(view: JobView, cause: Notice) -> Notice:
    message = (
        "The job cannot run as it was edited, so it has freed its pods and keeps its checkpoint. "
        f"Undo or mend the edit. {cause.reason}: {cause.message}"
    )
    return explain(Reason.EDIT_FAILED, message)


def standing_failure(view: JobView) -> Notice | None:
    """The failure that the job waits out, unless there has been another edit since."""
    status = view.job.status
    waits = status.edits and status.edits.failed_generation == view.job.generation
    return explain(Reason.EDIT_FAILED, status.message) if waits else None


def next_status(view: JobView, progress: Progress, *, has_failed: bool) -> EditStatus | None:
    job, status, now = view.job, view.job.status, revision(view.job)
    proof = EditStatus(proven=now, restarts=restart.restarts(view))
    seen = status.observed_generation == job.generation
    if not (old := status.edits):
        if status.step and not seen:  # it trained under an older operator, with unknown settings
            proof.proven = ""
        return proof if steps_made(progress) else None
    if has_failed:
        undone = now == old.proven  # if so, the next attempt starts at once, and counts
        failure = {
            "failed_attempt": view.attempt,
            "failed_generation": 0 if undone else job.generation,
        }
        return old.model_copy(update=failure | {"untried": not undone})
    # The step must be later than all that the status knew of when the edit was in use.
    settled = seen and status.phase == "Running" and status.attempt == view.attempt
    # A supervised step tries no replica, so it counts only in a job that will have none.
    went_on = progress.step > status.step
    went_on |= not job.spec.samples and steps_made(progress) > steps_made(status)
    if went_on and settled and rolling_update.is_in_use(view):
        return proof
    return old.model_copy(update={"untried": old.untried or now != old.proven})
