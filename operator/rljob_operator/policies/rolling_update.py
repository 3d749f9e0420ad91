"""When an edit may reach the pods, and when it has."""

from dataclasses import replace

from rljob.api.training import RouterReplay
from rljob.api.wire import Notice
from rljob_operator.builders import inference, trainer
from rljob_operator.job import ManagedJob
from rljob_operator.view import JobView

REFUSED = "SettingsRefused"


def refusal(view: JobView) -> Notice | None:
    """Only the trainer knows the model, and so whether an edit can work with it."""
    job, poll = view.job, view.poll
    if poll.refusal and poll.refused_generation == job.generation:
        message = f"The trainer keeps its old settings: {poll.refusal.rstrip('.')}. Undo the edit."
        return Notice(reason=REFUSED, message=message)
    taken = poll.report and poll.report.generation >= job.generation
    return None if taken else recorded_refusal(job)


def recorded_refusal(job: ManagedJob) -> Notice | None:
    """It outlasts the trainer that gave it, and other edits while replay is still asked for."""
    before = job.condition("SettingsApplied")
    if not before or before.reason != REFUSED:
        return None
    stands = before.observed_generation == job.generation or job.spec.router_replay.enabled
    return Notice(reason=REFUSED, message=before.message) if stands else None


def accepted(view: JobView) -> ManagedJob:
    """For new replicas. Replay is the one live field that a model can rule out."""
    job = view.job
    if not refusal(view):
        return job
    return replace(job, spec=job.spec.model_copy(update={"router_replay": RouterReplay()}))


def held(view: JobView) -> bool:
    """A trainer that answers has the first word, so that a mistaken edit breaks no replica."""
    report = view.poll.report
    deciding = report and not view.poll.error and report.generation < view.job.generation
    return bool(deciding or refusal(view))


def unapplied(view: JobView) -> Notice | None:
    """Why the spec, as it is now, is not yet what runs."""
    job, report = view.job, view.poll.report
    revision, wanted = inference.revision(job), job.spec.inference.replicas
    pods = view.pods("inference")
    done = sum(pod.ready and pod.revision == revision for pod in pods)
    outdated = any(pod.revision != revision for pod in pods)
    # Once they are applied, the loss of a pod is no news about the settings.
    if outdated or not (was_applied(view) or done == len(pods) == wanted):
        message = f"{done} of {wanted} replicas are ready with the new settings."
        return Notice(reason="UpdatingReplicas", message=message)
    if view.trainer_job and view.trainer_job.revision != trainer.revision(job):
        return Notice(reason="RestartingTrainer", message="The trainer restarts with a new pod.")
    if was_applied(view):
        return None
    if not view.trainer_job or not report or report.generation < job.generation:
        return Notice(reason="Delivering", message="The trainer has yet to take the settings.")
    return report.applying


def was_applied(view: JobView) -> bool:
    before, generation = view.job.condition("SettingsApplied"), view.job.generation
    return bool(before and before.status == "True" and before.observed_generation == generation)
