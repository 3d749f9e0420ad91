"""Stand-ins for the pods of the smallest job on GPUs: one replica and one trainer."""

from dataclasses import dataclass

from rljob.api.sizing import needs
from rljob.api.sizing.resources import GPU, GPU_TOLERATION, PodResources, filled_in
from rljob.api.spec import Spec
from rljob.api.workload import TemplateError, amount_in, merge
from rljob.cli.cluster.kubectl import Object
from rljob.cli.cluster.temporary_pod import STOCK_IMAGE, idle_pod
from rljob.cli.doctor.findings import Finding, failed, unknown
from rljob.cli.doctor.survey import CannotCheck, Survey
from rljob.core.text import size

SIZED = (needs.CPU, needs.MEMORY, needs.DISK)
"""What every container requests, unless the chart says otherwise."""
SMALLEST = Spec.model_validate(
    {
        "model": {"name": "org/model"},  # whose name suggests no size
        "dataset": {"source": "org/data"},
        "rewards": [{"name": "correct", "builtin": "exact"}],
        "training": {"steps": 1},
    }
)
ROLES = {
    "inference": {"vllm": needs.of_replica(SMALLEST), "sidecar": needs.of_sidecar(SMALLEST)},
    "trainer": {"trainer": needs.of_trainer(SMALLEST, leader=True)},
}
"""Each role's containers, of which the first has the GPU."""
IMAGES = {"vllm": "vllm", "sidecar": "operator", "trainer": "trainer"}
"""Each container's key in the chart's `images`."""


@dataclass(frozen=True)
class SamplePod:
    """A pod that admission and scheduling treat as they would the operator's."""

    role: str
    body: Object

    @property
    def spec(self) -> Object:
        return dict(self.body["spec"])

    def request(self, resource: str) -> float:
        """What the scheduler reserves: the pod's own figure, or else the sum of its containers'."""

        def of(owner: Object) -> float:
            given = owner.get("resources", {})
            return amount_in((given.get("limits", {}) | given.get("requests", {})).get(resource, 0))

        return of(self.spec) or sum(map(of, self.spec["containers"]))


def sample_pods(survey: Survey) -> list[SamplePod]:
    """Build them, with the chart's values if the user may read those."""
    try:
        return [sample_pod(role, survey.chart_values or {}) for role in ROLES]
    except (TemplateError, ValueError) as error:
        remedy = "Correct them, and run `helm upgrade`"
        raise CannotCheck(f"the chart's podDefaults are malformed: {error}", remedy) from None


def sample_pod(role: str, values: Object) -> SamplePod:
    pod, own = idle_pod("rljob-doctor", role, None), ROLES[role]
    (locked,), images = pod["spec"]["containers"], values.get("images", {})
    pod["spec"]["tolerations"] = [GPU_TOLERATION]
    pod["spec"]["volumes"] = [{"name": name, "emptyDir": {}} for name in ("tmp", "shm")]
    pod["spec"]["containers"] = [
        locked | {"name": name, "image": images.get(IMAGES[name], STOCK_IMAGE), "resources": {}}
        for name in own
    ]
    pod["spec"]["containers"][0]["resources"] = {"limits": {GPU: 1}}
    for layer in ("all", "gpu", role):
        pod = merge(pod, values.get("podDefaults", {}).get(layer) or {}, layer)
    # The operator may be of a later release.
    policy = PodResources.model_validate(values.get("podResources", {}), extra="ignore")
    containers = [
        _sized(pod["spec"], each, own[name], policy) if name in own else each
        for each in pod["spec"].get("containers", ())
        if (name := each["name"]) in own or name not in IMAGES
    ]
    return SamplePod(role, pod | {"spec": pod["spec"] | {"containers": containers}})


def _sized(spec: Object, container: Object, own: needs.Needs, policy: PodResources) -> Object:
    return container | {"resources": filled_in(spec, container, own.requests(own.scratch), policy)}


def unless_values_help(survey: Survey, message: str, remedy: str) -> Finding:
    """A failure that the chart's values can prevent, so only a doubt if they are unread."""
    if survey.chart_values is not None:
        return failed(message, remedy)
    why = f"{message}. The chart's values may settle that, but you may not read them"
    return unknown(why, remedy)


def shown(resource: str, quantity: float) -> str:
    return size(quantity) if resource.endswith(("memory", "storage")) else f"{quantity:g}"
