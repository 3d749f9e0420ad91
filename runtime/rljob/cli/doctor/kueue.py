"""Checks that Kueue, if the cluster has it, can admit this namespace's jobs."""

from collections.abc import Iterator
from dataclasses import replace

from rljob.api.manifest import GROUP, KIND, VERSION
from rljob.api.sizing.resources import GPU
from rljob.cli.cluster.kubectl import Object
from rljob.cli.doctor import flavors
from rljob.cli.doctor.findings import Finding, Level, failed, ok, or_else, unknown, warning
from rljob.cli.doctor.sample import sample_pods
from rljob.cli.doctor.survey import (
    KUEUE,
    KUEUE_API,
    CannotCheck,
    Installation,
    Survey,
    condition,
    selects,
)

FRAMEWORK = f"{KIND}.{VERSION}.{GROUP}"
EXAMPLE = "charts/rljob/examples/kueue.yaml"


def kueue(survey: Survey) -> Iterator[Finding]:
    if not survey.get(f"/apis/{KUEUE}"):
        yield ok("it is not installed, so jobs start without a queue")
        return
    if not survey.get(KUEUE_API):
        yield failed("it does not serve v1beta2", "Upgrade Kueue to 0.15 or later")
        return
    manager = _manager(survey)
    yield from or_else(_set_up(survey, manager), ok(f"{manager} is running, and knows RLJobs"))


def _set_up(survey: Survey, manager: Installation) -> Iterator[Finding]:
    if not manager.is_ready:
        yield failed(f"{manager} has no ready pod", f"See why with `{manager.describe_command}`")
    verdict = Level.FAILED if _local_queues(survey) else Level.WARNING
    integrations = manager.settings.get("integrations") or {}
    if FRAMEWORK not in (integrations.get("externalFrameworks") or ()):
        yield Finding(
            verdict,
            "it does not know RLJobs, so it would queue a job's pods a second time",
            f"Add {FRAMEWORK} to integrations.externalFrameworks in Kueue's configuration, "
            f"and run `kubectl rollout restart -n {manager.namespace} deployment/{manager.name}`",
        )
    if not survey.may("get", GROUP, "rljobs", manager):
        account = f"{{namespace: {manager.namespace}, serviceAccount: {manager.account}}}"
        yield Finding(verdict, "it may not read RLJobs", f"Set the chart's rbac.kueue to {account}")
    for operator in survey.serving:
        if not survey.may("create", KUEUE, "workloads", operator):
            yield Finding(
                verdict,
                f"the operator {operator} may not create Workloads, so it queues no job",
                "Upgrade the chart, with rbac.aggregate=true",
            )


def queues(survey: Survey) -> Iterator[Finding]:
    if not survey.get(KUEUE_API):
        return
    if not (local := _local_queues(survey)):
        yield warning(
            f"{survey.namespace} has no LocalQueue, so its jobs take GPUs outside Kueue's quotas",
            f"Create one named default, as in {EXAMPLE}",
        )
    for queue in local:
        name, parent = queue["metadata"]["name"], queue["spec"]["clusterQueue"]
        good = ok(f"{name} leads to the ClusterQueue {parent}, which can admit RLJobs")
        is_needed = name == "default" or len(local) == 1
        try:
            for finding in or_else(_queue(survey, queue), good):
                is_spared = finding.verdict == Level.FAILED and not is_needed
                yield replace(finding, verdict=Level.WARNING) if is_spared else finding
        except CannotCheck as why:
            yield unknown(f"the ClusterQueue {parent} behind {name}, as {why}")


def _queue(survey: Survey, local: Object) -> Iterator[Finding]:
    name, parent = local["metadata"]["name"], local["spec"]["clusterQueue"]
    try:
        queue = survey.get(f"{KUEUE_API}/clusterqueues/{parent}")
    except CannotCheck:
        yield from _inactive("LocalQueue", local)  # which follows its ClusterQueue
        raise
    if not queue:
        yield failed(
            f"{name} leads to the ClusterQueue {parent}, which does not exist",
            f"Create it, as in {EXAMPLE}",
        )
        return
    yield from _inactive("ClusterQueue", queue) or _inactive("LocalQueue", local)
    selector = queue["spec"].get("namespaceSelector")
    labels = (survey.namespace_object or {}).get("metadata", {}).get("labels", {})
    if selector is None or not selects(selector, labels):
        yield failed(
            f"the ClusterQueue {parent} takes no jobs from {survey.namespace}",
            "Have its namespaceSelector match the namespace. `{}` matches all",
        )
    yield from _uncovered(survey, queue)
    yield from flavors.above_quotas(survey, queue)
    yield from flavors.without_nodes(survey, queue)


def _inactive(kind: str, queue: Object) -> list[Finding]:
    if (active := condition(queue, "Active")).get("status") == "True":
        return []
    why = active.get("message") or "Kueue has not looked at it"
    return [
        failed(
            f"the {kind} {queue['metadata']['name']} is not active: {why}",
            "See that Kueue runs, that the ClusterQueue's flavours and admission checks exist, "
            "and that neither queue has a stopPolicy",
        )
    ]


def _uncovered(survey: Survey, queue: Object) -> Iterator[Finding]:
    groups = queue["spec"].get("resourceGroups", ())
    covered = {resource for group in groups for resource in group["coveredResources"]}
    requested = {
        resource
        for pod in sample_pods(survey)
        for container in pod.spec["containers"]
        for side in ("requests", "limits")
        for resource in container.get("resources", {}).get(side, ())
    }
    name = queue["metadata"]["name"]
    remedy = "Add each to its coveredResources with a quota, or to Kueue's excludeResourcePrefixes"
    try:
        settings = _manager(survey).settings.get("resources") or {}
    except CannotCheck as why:
        if left := ", ".join(sorted(requested - covered)):
            doubt = f"whether Kueue excludes {left}, which the ClusterQueue {name} does not cover"
            yield unknown(f"{doubt}, as {why}", remedy)
        return
    if missing := _counted(requested, settings) - covered:
        message = f"the ClusterQueue {name} does not cover {', '.join(sorted(missing))}"
        if missing == {GPU}:
            yield warning(f"{message}, so it admits only jobs with `gpus: 0`", remedy)
        else:
            yield failed(f"{message}, so it would never admit a job", remedy)


def _counted(requested: set[str], settings: Object) -> set[str]:
    """What a ClusterQueue must cover, after Kueue's exclusions and then its transformations."""
    if settings.get("quotaCheckStrategy") == "IgnoreUndeclared":
        return set()
    excluded = tuple(settings.get("excludeResourcePrefixes") or ())
    kept = {resource for resource in requested if not resource.startswith(excluded)}
    rules = [each for each in settings.get("transformations") or () if each["input"] in kept]
    replaced = {each["input"] for each in rules if each.get("strategy") == "Replace"}
    return (kept - replaced).union(*(each.get("outputs") or () for each in rules))


def _manager(survey: Survey) -> Installation:
    found = survey.installations("kueue", "manager-config", "controller_manager_config.yaml")
    if not found:
        raise CannotCheck(
            "Kueue's configuration is in no Deployment labelled app.kubernetes.io/name=kueue",
            f"See that Kueue runs, with {FRAMEWORK} in integrations.externalFrameworks",
        )
    return found[0]


def _local_queues(survey: Survey) -> list[Object]:
    return survey.items(f"{KUEUE_API}/namespaces/{survey.namespace}/localqueues")
