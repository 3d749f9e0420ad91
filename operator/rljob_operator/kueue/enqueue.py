"""Puts a job into its queue, and keeps its request there up to date."""

from rljob.api.manifest import GROUP, KIND, VERSION
from rljob.api.workload import TemplateError
from rljob_operator.builders import demand, trainer, workload
from rljob_operator.changes import Create, Patch, Write
from rljob_operator.kube.client import ApiError, KubeClient
from rljob_operator.objects import KINDS, Object
from rljob_operator.policies import admission
from rljob_operator.view import JobView
from rljob_operator.workloads import PRIORITY_LABEL, QUEUE_LABEL

DEFAULT_QUEUE = "default"


class Inadmissible(Exception):
    """The job cannot be put into its queue."""


async def default_queue(kube: KubeClient, view: JobView) -> Patch | None:
    """The label for a job that starts with none, if Kueue would queue its pods one by one.

    It names the queue that the trainer's template names, or else the namespace's default one.
    """
    seen = view.job.seen
    if "Workload" not in view.served or seen.labels.get(QUEUE_LABEL) or view.grant.whole:
        return None
    if not admission.vacated(view):
        return None
    try:
        of_pods = demand.templates(view.job)["trainer"]["metadata"]["labels"]
    except TemplateError:
        return None
    given = {key: of_pods[key] for key in (QUEUE_LABEL, PRIORITY_LABEL) if of_pods.get(key)}
    if QUEUE_LABEL not in given and not await kube.get("LocalQueue", seen.namespace, DEFAULT_QUEUE):
        return None
    if await _takes_children(kube, view):
        return None
    labels = seen.labels | {QUEUE_LABEL: DEFAULT_QUEUE} | given
    return Patch.of_version(seen, {"/metadata/labels": labels})


async def request(kube: KubeClient, view: JobView) -> list[Write]:
    """The write, if any, after which the job waits for what it needs now. Raises Inadmissible."""
    old = view.grant.whole
    if "Workload" not in view.served or not view.job.seen.labels.get(QUEUE_LABEL):
        return []
    if not admission.vacated(view) or (old and (old.reserved or old.void)):
        return []
    new = workload.whole(view.job)
    annotations = new["metadata"]["annotations"]
    if old and old.seen.annotations.get(workload.REQUEST) == annotations[workload.REQUEST]:
        return []
    new["spec"] |= await _priority(kube, view, new["spec"]["podSets"][0]["template"])
    if old:  # it keeps its place
        spec = new["spec"] | {"active": old.active}
        values = {"/spec": spec, "/metadata/annotations": old.seen.annotations | annotations}
        return [Patch.of_version(old.seen, values)]
    if await _takes_children(kube, view):
        raise Inadmissible(
            "Kueue would queue the job's pods a second time, apart from the job. An administrator "
            f"must add {KIND}.{VERSION}.{GROUP} to Kueue's integrations.externalFrameworks."
        )
    # A mistake in a pod should show now, and not after hours in the queue.
    return [*_dry_runs(view), Create(new)]


def trial_of_edit(view: JobView) -> list[Write]:
    """The dry runs that an edit must pass before the job gives up its quota for it."""
    whole = view.grant.whole
    return _dry_runs(view) if whole and whole.admitted and admission.outgrown(view, whole) else []


def _dry_runs(view: JobView) -> list[Write]:
    controllers = [demand.controller_of(view.job, role) for role in view.job.replicas]
    return [Create(body, dry_run=True) for body in [*controllers, _leader(view)]]


def _leader(view: JobView) -> Object:
    return trainer.leader_job(view.job, trainer.Launch(view.attempt + 1))


async def _takes_children(kube: KubeClient, view: JobView) -> bool:
    """Whether Kueue's webhook treats our Job as a job of its own, not knowing of RLJobs."""
    try:
        taken = await kube.create(_leader(view), dry_run=True)
    except ApiError as error:
        if error.status not in (400, 403, 409, 413, 422, 500):
            raise
        return False  # its own dry run will say why
    return bool(taken["spec"].get("suspend"))


async def _priority(kube: KubeClient, view: JobView, template: Object) -> Object:
    """The priority of the job's label, or else of its trainer's pods, or else the cluster's."""
    kind, name = "WorkloadPriorityClass", view.job.seen.labels.get(PRIORITY_LABEL)
    if not name:
        kind, name = "PriorityClass", template["spec"].get("priorityClassName")
    if name and not (found := await kube.get(kind, None, name)):
        raise Inadmissible(f"There is no {kind} {name}. Create it, or name another.")
    if not name:
        defaults = (each for each in (await kube.list(kind, None))[0] if each.get("globalDefault"))
        found = min(defaults, key=lambda each: each["value"], default=None)
    if not found:
        return {"priority": 0}
    group = KINDS[kind].api_version.partition("/")[0]
    reference = {"group": group, "kind": kind, "name": found["metadata"]["name"]}
    return {"priority": found["value"], "priorityClassRef": reference}
