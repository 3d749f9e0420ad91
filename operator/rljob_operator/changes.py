"""The children to create, patch and delete, so that a job follows its plan."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rljob_operator.builders import gpu, network, settings, storage, trainer, volcano
from rljob_operator.builders.demand import controller_of
from rljob_operator.objects import DISRUPTIONS, REVISION, SERVERS, JobObject, Object, Pod, dig
from rljob_operator.plan import Plan
from rljob_operator.policies import exits, gang, placement, rolling_update
from rljob_operator.view import JobView

LOST_SECONDS = 10


class Create(NamedTuple):
    """A new child. Unlike a server-side apply, this never takes over somebody else's object."""

    body: Object
    dry_run: bool = False


class Patch(NamedTuple):
    """New values for a child, by JSON pointer."""

    child: JobObject
    values: Object

    @classmethod
    def of_version(cls, child: JobObject, values: Object) -> "Patch":
        """A patch that fails if the child has changed since it was seen."""
        return cls(child, values | {"/metadata/resourceVersion": str(child.version)})


class SetStatus(NamedTuple):
    """A child's new status, which fails if the child has changed since it was seen."""

    child: JobObject
    status: Object


Write = Create | Patch | SetStatus


def changes(view: JobView, plan: Plan) -> list[Write]:
    """The writes, in an order in which no pod starts before what it needs. Raises TemplateError."""
    if not plan.runs:
        return []
    job, result = view.job, list[Write]()
    if plan.launch or not view.workload("inference") or _secret_is_missing(view):
        result.append(Create(settings.secret(job)))
    # Not watched, as a cluster may lack the kind. It cannot go while a pod has its device, and a
    # pod that lacks it gets no word from the scheduler.
    if (device := gpu.claim(job)) and all(pod.role == "teacher" for pod in view.model_pods):
        result.append(Create(device))
    # Only once: a claim that was deleted and made anew would restart the run without a word.
    if plan.launch and plan.launch.attempt == 1 and (claim := storage.claim(job)):
        result.append(Create(claim))
    for body in [_settings(view, plan), *network.network_policies(job), *network.services(job)]:
        result += _create_or_patch(view, body)
    result += _pod_group(view, plan)
    for role in reversed(job.replicas):
        result += _create_scale_or_roll(view, role)
    return [*result, *_trainer(view, plan)]


def _pod_group(view: JobView, plan: Plan) -> Iterator[Create | Patch]:
    body, child = gang.pod_group(view, plan.launch), gang.observed(view)
    if body and not child:
        yield Create(body)
    elif body and child:
        annotations, queue = body["metadata"]["annotations"], body["spec"].get("queue")
        if (child.revision, child.spec.get("queue")) != (annotations[REVISION], queue):
            values = {"/metadata/annotations": child.annotations | annotations}
            yield Patch(child, values | {"/spec": body["spec"]})


def _in_gang(view: JobView, owner: Object) -> Object:
    """A workload or Job whose pods are members of any gang that the job asks for."""
    if asked := gang.of(view):
        owner["spec"]["template"] = volcano.member(view.job, asked, owner["spec"]["template"])
    return owner


def _settings(view: JobView, plan: Plan) -> Object:
    leader = None if plan.launch else view.leader_job
    held = view.all("ConfigMap") if rolling_update.held(view) else None
    layout = leader.layout if leader else settings.layout_of(view.job)
    return settings.config_map(view.job, layout, held[0].data if held else {})


def _trainer(view: JobView, plan: Plan) -> list[Create]:
    """The Jobs of a new attempt."""
    if plan.launch or plan.stop_trainer:
        # A trainer is stopped only for a successor that the API server would take.
        launch = plan.launch or trainer.Launch(view.attempt + 1)
        bodies = [trainer.leader_job(view.job, launch), trainer.worker_job(view.job, launch)]
    elif view.leader_job and not view.worker_job and not plan.exit:  # its launch broke off
        launch = trainer.Launch(view.attempt, disruptions=view.leader_job.count(DISRUPTIONS))
        bodies = [trainer.worker_job(view.job, launch)]
    else:
        bodies = []
    return [Create(_in_gang(view, body), dry_run=plan.stop_trainer) for body in bodies if body]


def _secret_is_missing(view: JobView) -> bool:
    """Whether a pod says that it lacks the tokens. Secrets are not watched."""
    words = f'"{view.job.secret}" not found'
    return any(words in each.waiting_message for pod in view.pods() for each in pod.containers)


def _create_or_patch(view: JobView, body: Object) -> Iterator[Create | Patch]:
    child = next((c for c in view.all(body["kind"]) if c.name == body["metadata"]["name"]), None)
    if child is None:
        yield Create(body)
        return
    section, actual = ("data", child.data) if "data" in body else ("spec", child.spec)
    selects_others = child.spec.get("selector") != dig(body, "spec", "selector")
    if selects_others or not _covers(actual, body[section]):
        yield Patch(child, {f"/{section}": actual | body[section]})


def _covers(actual: Any, wanted: Any) -> bool:
    """Equality, but for the defaults that the API server adds."""
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(_covers(actual.get(k), wanted[k]) for k in wanted)
    if isinstance(wanted, list):
        fits = isinstance(actual, list) and len(actual) == len(wanted)
        return fits and all(map(_covers, actual, wanted))
    return bool(actual == wanted)


def _create_scale_or_roll(view: JobView, role: str) -> Iterator[Create | Patch]:
    """A role's workload. It exists with no pods during a warm start, so its faults show early."""
    job, child = view.job, view.workload(role)
    replicas = placement.replicas(view, role, child.spec["replicas"] if child else 0)
    if child is None:
        # Replay is the one field of the replicas that a trainer can rule out.
        had_replay = any(settings.accepted_replay(held.data) for held in view.all("ConfigMap"))
        accepted = job.without_replay() if rolling_update.refusal(view) and not had_replay else job
        body = _in_gang(view, controller_of(accepted, role))
        body["spec"]["replicas"] = replicas
        yield Create(body)
        return
    values: Object = {}
    if child.spec["replicas"] != replicas:
        values["/spec/replicas"] = replicas
    revision = rolling_update.revision(job, role)
    if child.revision != revision and not (role in SERVERS and rolling_update.held(view)):
        values["/spec/template"] = _in_gang(view, controller_of(job, role))["spec"]["template"]
        values["/metadata/annotations"] = child.annotations | {REVISION: revision}
    if values:
        yield Patch(child, values)


def deletions(view: JobView, plan: Plan) -> list[JobObject]:
    """The children that the plan has no use for, and then the pods that are stuck terminating."""
    trains = plan.runs and not (plan.stop_trainer or plan.stop_leader)
    in_use = trains or bool(plan.ending and _is_winding_down(view))
    unwanted = [*_unwanted_jobs(view, plan, "trainer", in_use=in_use), *_workers(view, plan)]
    unwanted += view.all("Service") if plan.ending else []
    for role in SERVERS:
        unwanted += _outdated_replicas(view, role) if plan.runs else view.all("StatefulSet", role)
    unwanted += _surplus_replicas(view) if plan.runs else []
    unwanted += _evicted_sandboxes(view) if plan.runs else view.all("Deployment")
    unwanted += [each for each in view.all("PodGroup") if not (plan.runs and gang.is_in_use(view))]
    unwanted += [pod for pod in view.pods() if pod.orphaned and not pod.over]
    # No kubelet is left to confirm their end. Should they still run, attempts fence them out.
    graceful = (pod for pod in view.pods() if pod.grace_seconds)
    stuck = [pod for pod in graceful if pod.deleting and view.reached(pod.deleting, LOST_SECONDS)]
    return [child for child in unwanted if not child.deleting] + [*stuck]


def _workers(view: JobView, plan: Plan) -> list[JobObject]:
    """The workers' unwanted Jobs, and the live pods of a Job that stays only for a log."""
    if plan.succeeded:
        return view.all("Job", "worker")
    in_use = plan.runs and not plan.stop_trainer
    jobs = _unwanted_jobs(view, plan, "worker", in_use=in_use)
    spared = {job.attempt for job in view.all("Job", "worker") if job not in jobs}
    spared -= {view.attempt} if in_use else set()
    return jobs + [pod for pod in view.pods("worker") if pod.attempt in spared and not pod.over]


def _unwanted_jobs(view: JobView, plan: Plan, role: str, *, in_use: bool) -> list[JobObject]:
    """A role's Jobs, but for the one in use, and the newest that has ended: it has the logs."""
    ended = {pod.attempt for pod in view.pods(role) if pod.over and not pod.deleting}
    keep = {max(ended, default=None)}
    if in_use:
        keep.add(view.attempt)
    elif not plan.ending:
        keep.discard(view.attempt)  # else its exit would be judged when the job resumes
    return [job for job in view.all("Job", role) if job.attempt not in keep]


def _is_winding_down(view: JobView) -> bool:
    """Whether the leader has only just exited. A pod's phase lags its container."""
    end = view.leader.trainer_end if view.leader else None
    return bool(end and end.finished_at and not view.reached(end.finished_at, exits.SETTLE_SECONDS))


def _outdated_replicas(view: JobView, role: str) -> list[Pod]:
    """Those that a rolling update would wait for, even when the update is what would mend them."""
    owner, revision = view.workload(role), rolling_update.revision(view.job, role)
    if not owner or owner.revision != revision:
        return []
    if owner.status.get("observedGeneration") != owner.generation:
        return []  # the pod would come back as it was
    # On a shared GPU, an old replica may hold the very memory that a new one waits for.
    shared = view.job.spec.shared_gpu and role == "inference"
    outdated = (pod for pod in view.live(role) if pod.revision != revision)
    return [pod for pod in outdated if shared or not pod.ready]


def _surplus_replicas(view: JobView) -> list[Pod]:
    """Those that a shrunk StatefulSet keeps, while a quota that they fill refuses a lower pod."""
    if not (owner := view.workload("inference")):
        return []
    names = {f"{view.job.name}-inference-{index}" for index in range(owner.spec["replicas"])}
    pods = view.pods("inference")
    if names <= {pod.name for pod in pods} or not view.job.spec.inference.autoscale:
        return []
    return [pod for pod in pods if pod.name not in names]


def _evicted_sandboxes(view: JobView) -> list[Pod]:
    """Those that a Deployment would let pile up. The newest stays, as it says why it ended."""
    ended = (pod for pod in view.pods("sandbox") if pod.over and not pod.deleting)
    return sorted(ended, key=lambda pod: pod.created)[:-1]
