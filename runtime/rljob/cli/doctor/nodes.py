"""Checks that there are GPU nodes on which a job's pods can run, and their driver."""

from collections.abc import Iterator

from rljob.api.limits import MIN_DRIVER
from rljob.api.sizing.needs import DISK, GIB
from rljob.api.sizing.resources import GPU, GPU_KINDS
from rljob.api.workload import amount_in, bytes_in
from rljob.cli.cluster.kubectl import Object
from rljob.cli.doctor.findings import Finding, Level, listed, ok, unknown, warning
from rljob.cli.doctor.sample import SIZED, SamplePod, sample_pods, shown
from rljob.cli.doctor.survey import Survey, condition, selects

HARDWARE_LABELS = (
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
"""A node with one of these has GPUs, whether or not it offers them."""
DRIVER_KEYS = (
    "nvidia.com/cuda.driver-version.major",  # GPU feature discovery's label
    "nvidia.com/cuda.driver.major",  # and its older one
    "cloud.google.com/cuda.driver-version.major",  # GKE's annotation
)
IMAGES_BYTES = 40 * GIB
"""An allowance for the unpacked images of vLLM and the trainer, which no request counts."""
GKE_DRIVER = "cloud.google.com/gke-gpu-driver-version"
"""Only `default` or `latest`, whose numbers depend on the node's image."""
GKE_REMEDY = "On GKE, give the node pool gpu-driver-version=latest"


def gpu_nodes(survey: Survey) -> Iterator[Finding]:
    nodes = with_gpus(survey)
    offering = [node for node in nodes if _gpus(node)]
    if silent := [node for node in nodes if not _gpus(node)]:
        yield warning(
            f"there are GPUs, but no {GPU} is offered, on {_names(silent)}",
            "Install NVIDIA's driver and device plugin there. With a DRA driver alone, "
            "only jobs with sharedGPU.mode: DRA can run",
        )
    usable = [node for node in offering if _is_up(node)]
    if down := [node for node in offering if not _is_up(node)]:
        yield warning(
            f"not ready, or cordoned: {_names(down)}",
            f"See why with `kubectl describe node {down[0]['metadata']['name']}`",
        )
    if not nodes:
        yield warning(
            f"no node offers {GPU}, so only jobs with `gpus: 0` can run now",
            "Add GPU nodes with NVIDIA's device plugin. If an autoscaler adds them on demand, "
            "run this command again while one is up",
        )
    if usable:
        yield _placement(survey, usable)


def _placement(survey: Survey, nodes: list[Object]) -> Finding:
    """Whether each role has a node. Only a warning, as jobs and Kueue's flavours add their own."""
    for pod in sample_pods(survey):
        selector = pod.spec.get("nodeSelector", {})
        chosen = with_labels(nodes, selector)
        if not chosen:
            wanted = listed(f"{key}={value}" for key, value in selector.items())
            return warning(
                f"no GPU node has the labels that {pod.role} pods select: {wanted}",
                "Correct the nodeSelector in the chart's podDefaults, or add such nodes",
            )
        if not (chosen := [node for node in chosen if _has_affinity(node, pod)]):
            return warning(
                f"no GPU node meets the nodeAffinity that {pod.role} pods require",
                "Correct the affinity in the chart's podDefaults, or add such nodes",
            )
        if not (open_to_it := [node for node in chosen if not _barring(node, pod)]):
            taints = listed({taint for node in chosen for taint in _barring(node, pod)})
            return warning(
                f"every GPU node for {pod.role} pods has a taint that bars them: {taints}",
                "Tolerate it in the chart's podDefaults, a job's podTemplate or Kueue's flavour",
            )
        if all(_lacking(node, pod) for node in open_to_it):
            first = open_to_it[0]
            return warning(
                f"every GPU node is too small for even the smallest job's {pod.role} pods: "
                f"{first['metadata']['name']} has {'; '.join(_lacking(first, pod))}",
                "Use larger nodes or disks (on EKS, raise the node group's volumeSize), "
                "or lower any requests in the chart's podDefaults",
            )
    return ok(f"{sum(map(_gpus, nodes))} GPUs are offered by {_names(nodes)}")


def driver(survey: Survey) -> Iterator[Finding]:
    if not (nodes := with_gpus(survey)):
        yield unknown("there is no GPU node", "Run this command again while one is up")
        return
    known = [(node, major) for node in nodes if (major := _driver(node))]
    if old := [(node, major) for node, major in known if major < MIN_DRIVER]:
        where = listed(f"{node['metadata']['name']} has R{major}" for node, major in old)
        yield Finding(
            Level.FAILED if len(old) == len(nodes) else Level.WARNING,
            f"the images need R{MIN_DRIVER} or later, but {where}",
            f"Upgrade NVIDIA's driver, or keep jobs off those nodes. {GKE_REMEDY}",
        )
    if silent := [node for node in nodes if not _driver(node)]:
        remedy = f"See that nvidia-smi shows {MIN_DRIVER} or later, or add GPU feature discovery"
        if any(_labels(node).get(GKE_DRIVER) == "default" for node in silent):
            remedy = f"GKE's default driver may be too old. {GKE_REMEDY}. {remedy}"
        yield unknown(f"no label gives the driver's version on {_names(silent)}", remedy)
    if not old and not silent:
        yield ok(f"every GPU node has R{min(major for _, major in known)} or later")


def with_gpus(survey: Survey) -> list[Object]:
    def has_hardware(node: Object) -> bool:
        return any(_labels(node).get(label, "false") != "false" for label in HARDWARE_LABELS)

    return [node for node in survey.items("/api/v1/nodes") if _gpus(node) or has_hardware(node)]


def with_labels(nodes: list[Object], labels: dict[str, str]) -> list[Object]:
    return [node for node in nodes if selects({"matchLabels": labels}, _labels(node))]


def _gpus(node: Object) -> int:
    offered = node["status"].get("allocatable", {})
    return sum(bytes_in(count) for name, count in offered.items() if name.startswith(GPU_KINDS))


def _driver(node: Object) -> int | None:
    given = node["metadata"].get("annotations", {}) | _labels(node)
    return next((int(given[key]) for key in DRIVER_KEYS if given.get(key, "").isdecimal()), None)


def _is_up(node: Object) -> bool:
    is_ready = condition(node, "Ready").get("status") == "True"
    return is_ready and not node["spec"].get("unschedulable")


def _has_affinity(node: Object, pod: SamplePod) -> bool:
    """Whether the node meets one of the terms that the pod requires, if it requires any."""

    def holds(rule: Object, values: dict[str, str]) -> bool:
        if rule["operator"] not in ("Gt", "Lt"):
            return selects({"matchExpressions": [rule]}, values)
        try:
            excess = int(values[rule["key"]]) - int(rule["values"][0])
        except (LookupError, ValueError):
            return False
        return excess > 0 if rule["operator"] == "Gt" else excess < 0

    def meets(term: Object) -> bool:
        fields = {"metadata.name": node["metadata"]["name"]}
        results = [holds(rule, _labels(node)) for rule in term.get("matchExpressions", ())]
        results += [holds(rule, fields) for rule in term.get("matchFields", ())]
        return bool(results) and all(results)  # an empty term matches no node

    affinity = pod.spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    try:
        return required is None or any(map(meets, required["nodeSelectorTerms"]))
    except (AttributeError, LookupError, TypeError):  # the API server would refuse the pod
        return False


def _lacking(node: Object, pod: SamplePod) -> list[str]:
    """What the node has too little of for the pod, even when it is empty."""
    offered, lacks = node["status"].get("allocatable", {}), []
    for resource in (each for each in SIZED if each in offered):
        has, need, whose = amount_in(offered[resource]), pod.request(resource), "they need"
        if resource == DISK:
            need, whose = need + IMAGES_BYTES, "they and the images need about"
        if has < need:
            lacks.append(
                f"{shown(resource, has)} of {resource}, and {whose} {shown(resource, need)}"
            )
    return lacks


def _barring(node: Object, pod: SamplePod) -> list[str]:
    """The keys of the node's taints that keep the pod away."""

    def tolerates(toleration: Object, taint: Object) -> bool:
        names = ("key", "effect")
        applies = all(toleration.get(name) in (None, "", taint[name]) for name in names)
        same = toleration.get("value", "") == taint.get("value", "")
        return applies and (same or toleration.get("operator") == "Exists")

    return [
        taint["key"]
        for taint in node["spec"].get("taints", ())
        if taint["effect"] != "PreferNoSchedule"
        and not any(tolerates(each, taint) for each in pod.spec.get("tolerations", ()))
    ]


def _labels(node: Object) -> dict[str, str]:
    return dict(node["metadata"].get("labels", {}))


def _names(nodes: list[Object]) -> str:
    return listed(node["metadata"]["name"] for node in nodes)
