"""The writes that bring a job's children in line with its plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rljob_operator.builders import gpu, inference, network, settings, storage, trainer
from rljob_operator.objects import DISRUPTIONS, REVISION, JobObject, Object, dig
from rljob_operator.plan import Plan
from rljob_operator.policies import rolling_update
from rljob_operator.view import JobView


@dataclass(frozen=True)
class Create:
    """Unlike a server-side apply, this can never take over somebody else's object."""

    body: Object
    dry_run: bool = False


@dataclass(frozen=True)
class Patch:
    child: JobObject
    values: dict[str, Any]
    """By JSON pointer."""


def changes(view: JobView, plan: Plan) -> list[Create | Patch]:
    """In an order in which no pod starts before what it needs. Raises TemplateError."""
    if not plan.runs:
        return []
    job, result = view.job, list[Create | Patch]()
    if plan.launch or not view.stateful_set or _secret_is_missed(view):
        result.append(Create(settings.secret(job)))
    # Not watched, as a cluster may lack the kind. It cannot go while a pod has its device, and a
    # pod that lacks it gets no word from the scheduler.
    in_use = any(pod.placed and not pod.over for pod in view.pods())
    if (device := gpu.claim(job)) and not in_use:
        result.append(Create(device))
    # Only once: a claim that was deleted and made anew would restart the run without a word.
    if plan.launch and plan.launch.attempt == 1 and (claim := storage.claim(job)):
        result.append(Create(claim))
    policy = [network.network_policy(job)] if job.config.network_policy else []
    services = [network.trainer_service(job), network.chat_service(job)]
    for body in [_settings(view, plan), *policy, *services]:
        result += _match(view, body)
    result += _inference(view)
    return result + _trainer(view, plan)


def _settings(view: JobView, plan: Plan) -> Object:
    job, leader = view.job, None if plan.launch else view.trainer_job
    held = next(iter(view.all("ConfigMap")), None) if rolling_update.held(view) else None
    layout = leader.layout if leader else settings.layout(job)
    return settings.config_map(job, layout, held.body if held else None)


def _trainer(view: JobView, plan: Plan) -> list[Create]:
    job, leader = view.job, view.trainer_job
    if new := plan.launch:
        bodies = [
            trainer.trainer_job(job, new.attempt, new.restarts, new.disruptions),
            trainer.worker_job(job, new.attempt, new.disruptions),
        ]
    elif plan.stop_trainer:  # only for a successor that the API server would take
        attempt = view.attempt + 1
        bodies = [trainer.trainer_job(job, attempt, 0), trainer.worker_job(job, attempt)]
    elif leader and not view.worker_job and not plan.exit:  # the pass that launched it broke off
        bodies = [trainer.worker_job(job, view.attempt, leader.count(DISRUPTIONS))]
    else:
        bodies = []
    return [Create(body, dry_run=plan.stop_trainer) for body in bodies if body]


def _secret_is_missed(view: JobView) -> bool:
    """Secrets are not watched, but a pod that lacks one says so."""
    waits = (dig(c, "state", "waiting", "message") for p in view.pods() for c in p.containers)
    return any(f'"{view.job.secret}" not found' in (message or "") for message in waits)


def _match(view: JobView, body: Object) -> Iterator[Create | Patch]:
    name, section = body["metadata"]["name"], "data" if "data" in body else "spec"
    child = next((child for child in view.all(body["kind"]) if child.name == name), None)
    if child is None:
        yield Create(body)
    elif not _covers(child.body.get(section), body[section]) or _selects_others(child, body):
        yield Patch(child, {f"/{section}": child.body.get(section, {}) | body[section]})


def _selects_others(child: JobObject, body: Object) -> bool:
    return bool(dig(child.body, "spec", "selector") != dig(body, "spec", "selector"))


def _covers(actual: Any, wanted: Any) -> bool:
    """Equality, but for the defaults that the API server adds."""
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(_covers(actual.get(k), wanted[k]) for k in wanted)
    if isinstance(wanted, list):
        fits = isinstance(actual, list) and len(actual) == len(wanted)
        return fits and all(map(_covers, actual, wanted))
    return bool(actual == wanted)


def _inference(view: JobView) -> Iterator[Create | Patch]:
    job, child = view.job, view.stateful_set
    if child is None:
        yield Create(inference.stateful_set(rolling_update.accepted(view)))
        return
    replicas, revision = job.spec.inference.replicas, inference.revision(job)
    values: dict[str, Any] = {}
    if child.body["spec"]["replicas"] != replicas:
        values["/spec/replicas"] = replicas
    if child.revision != revision and not rolling_update.held(view):
        values["/spec/template"] = inference.stateful_set(job)["spec"]["template"]
        values["/metadata/annotations"] = child.metadata["annotations"] | {REVISION: revision}
    if values:
        yield Patch(child, values)
