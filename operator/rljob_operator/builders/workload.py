"""The Workloads with which a job asks Kueue for quota."""

from rljob.api.manifest import GROUP
from rljob.core.digest import digest
from rljob_operator.builders import demand, inference, sandbox, teacher, trainer
from rljob_operator.job import ManagedJob
from rljob_operator.objects import KUEUE, REVISION, JobObject, Object, dig
from rljob_operator.workloads import PRIORITY_LABEL, QUEUE_LABEL, TIME_LIMIT_LABEL, Workload

NEEDS = f"{GROUP}/needs"
"""A digest of what each pod needs of a node, and of the trainer's size."""
REQUEST = f"{GROUP}/request"
"""A digest of all that the Workload asks for."""
PLACEMENT = (
    *("nodeSelector", "affinity", "tolerations", "priorityClassName"),
    *("runtimeClassName", "resources", "resourceClaims"),
)
POD_GROUP = (f"{KUEUE}/pod-group-", QUEUE_LABEL, PRIORITY_LABEL, TIME_LIMIT_LABEL)
"""How the labels and annotations start with which Kueue would queue a pod by itself."""


def pod_sets(job: ManagedJob) -> list[Object]:
    """All the job's pods. Workers count as leaders, so that all ranks get one flavor."""
    counts = {"trainer": job.spec.trainer.replicas} | (job.replicas if job.spec.samples else {})
    return [pod_set(role, count, demand.templates(job)[role]) for role, count in counts.items()]


def pod_set(name: str, count: int, template: Object) -> Object:
    result = {"name": name, "count": count, "template": without_pod_group(template)}
    annotations = dig(template, "metadata", "annotations") or {}
    for how in ("required", "preferred"):
        if level := annotations.get(f"{KUEUE}/podset-{how}-topology"):
            return result | {"topologyRequest": {how: level}}
    return result


def without_pod_group(template: Object) -> Object:
    metadata = dict(template["metadata"])
    for part in ("labels", "annotations"):
        given = metadata.get(part, {})
        metadata[part] = {key: given[key] for key in given if not key.startswith(POD_GROUP)}
    return template | {"metadata": metadata}


def revision(job: ManagedJob) -> str:
    """Changes with every edit of a pod."""
    roles = inference, teacher, sandbox, trainer
    return digest([role.revision(job) for role in roles])


def needs(sets: list[Object]) -> str:
    def of(each: Object) -> object:
        pod = each["template"]["spec"]
        containers = [*pod.get("initContainers", ()), *pod["containers"]]
        resources = [container.get("resources") for container in containers]
        return [each.get("topologyRequest"), resources, *map(pod.get, PLACEMENT)]

    return digest([sets[0]["count"], *map(of, sets)])


def whole(job: ManagedJob) -> Object:
    """The Workload for all the job's pods, as yet without a priority."""
    labels, sets = job.seen.labels, pod_sets(job)
    spec: Object = {"queueName": labels[QUEUE_LABEL], "podSets": sets}
    if (limit := labels.get(TIME_LIMIT_LABEL, "")).isdecimal():
        spec["maximumExecutionTimeSeconds"] = int(limit)
    asked = [labels.get(key) for key in (QUEUE_LABEL, PRIORITY_LABEL, TIME_LIMIT_LABEL)]
    result = job.child("Workload", f"rljob-{job.run}", spec=spec)
    result["metadata"]["labels"][f"{KUEUE}/job-uid"] = job.uid
    result["metadata"]["annotations"] = {
        REVISION: revision(job),
        NEEDS: needs(sets),
        REQUEST: digest([asked, needs(sets), [each["count"] for each in sets]]),
    }
    return result


def extra(job: ManagedJob, admitted: Workload, role: str, name: str, owner: JobObject) -> Object:
    """The Workload for one more pod.

    The RLJob must not own it: Kueue suspends a Job whose owner's newest Workload is not admitted.
    """
    kept = ("queueName", "priority", "priorityClassRef")
    spec = {key: admitted.seen.spec[key] for key in kept if key in admitted.seen.spec}
    sets = [pod_set(role, 1, demand.templates(job)[role])]
    result = job.child("Workload", name, role, spec=spec | {"podSets": sets})
    result["metadata"]["ownerReferences"] = [owner.reference]
    return result
