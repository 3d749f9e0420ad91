"""Checks that the jobs which a ClusterQueue admits can then have their pods."""

from collections import Counter
from collections.abc import Iterator

from rljob.api.sizing.resources import GPU
from rljob.api.workload import amount_in
from rljob.cli.cluster.kubectl import Object
from rljob.cli.doctor.findings import Finding, listed, warning
from rljob.cli.doctor.nodes import with_gpus, with_labels
from rljob.cli.doctor.survey import KUEUE_API, Survey


def without_nodes(survey: Survey, queue: Object) -> Iterator[Finding]:
    """Only a warning, as an autoscaler may add a flavour's nodes on demand."""
    names = {flavor for flavor, resource, _ in _quotas(queue) if resource == GPU}
    flavors = [one for name in names if (one := survey.get(f"{KUEUE_API}/resourceflavors/{name}"))]
    if not flavors or not (nodes := with_gpus(survey)):  # which other checks report
        return
    if not any(with_labels(nodes, one.get("spec", {}).get("nodeLabels", {})) for one in flavors):
        yield warning(
            f"no GPU node has the labels of a flavour of {queue['metadata']['name']}: "
            f"{listed(names)}",
            "Correct the ResourceFlavor's nodeLabels, or add such nodes",
        )


def above_quotas(survey: Survey, queue: Object) -> Iterator[Finding]:
    nominal: Counter[str] = Counter()
    for _, resource, amount in _quotas(queue):
        nominal.update({resource: amount})
    for quota in survey.items(survey.cluster.path("resourcequotas")):
        hard = quota["spec"].get("hard", {}).items()
        if lower := [
            k for k, most in hard if amount_in(most) < nominal[k.removeprefix("requests.")]
        ]:
            yield warning(
                f"the ResourceQuota {quota['metadata']['name']} allows less {listed(lower)} than "
                f"{queue['metadata']['name']}, so Kueue may admit jobs whose pods are refused",
                "Take that out of the ResourceQuota, and leave the limit to Kueue",
            )


def _quotas(queue: Object) -> Iterator[tuple[str, str, float]]:
    """Each flavour's name, with a resource and its nominal quota."""
    for group in queue["spec"].get("resourceGroups", ()):
        for flavor in group.get("flavors", ()):
            for resource in flavor["resources"]:
                yield flavor["name"], resource["name"], amount_in(resource["nominalQuota"])
