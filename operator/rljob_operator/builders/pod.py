"""What a job's pods have in common."""

from collections.abc import Collection
from typing import Literal

from rljob.api.live import LIVE, Effect
from rljob.api.sizing.needs import Needs
from rljob.api.sizing.resources import GPU_TOLERATION
from rljob.api.teacher import Teacher
from rljob.api.workload import Inference, PodTemplate, TemplateError, Trainer, merge
from rljob.core.digest import digest
from rljob_operator.builders import gpu, resources
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Object, dig

Role = Literal["inference", "teacher", "trainer"]
Side = Inference | Teacher | Trainer

USER = 65532
MAIN = {"inference": "vllm", "teacher": "vllm", "trainer": "trainer"}
IDENTITY_FLAGS = ("--name=$(RLJOB_POD_NAME)", "--host=$(RLJOB_POD_IP)")
QUEUE_LABELS = ("kueue.x-k8s.io/", "volcano.sh/", "scheduling.volcano.sh/", "scheduling.x-k8s.io/")


def literal(text: str) -> str:
    """Escapes `$`, as the kubelet expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": literal(value)} for name, value in values.items()]


def identity() -> list[Object]:
    """The variables that IDENTITY_FLAGS use."""
    fields = {"RLJOB_POD_NAME": "metadata.name", "RLJOB_POD_IP": "status.podIP"}
    return [{"name": n, "valueFrom": {"fieldRef": {"fieldPath": f}}} for n, f in fields.items()]


def token(job: ManagedJob, variable: str, key: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": job.secret, "key": key}}}


def probe(port: int, path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"port": port, "path": path},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def container(
    job: ManagedJob, name: str, image: str, env: list[Object], mounts: list[Object], **more: object
) -> Object:
    """A locked-down container. With a read-only root and no passwd entry, its home is /tmp."""
    home = {"HOME": "/tmp", "USER": "rljob", "TMPDIR": "/tmp", "PYTHONUNBUFFERED": "1"}
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": job.config.image_pull_policy,
        "workingDir": "/tmp",
        "env": [*variables(home), *env],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}, *mounts],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        **more,
    }


def revision(job: ManagedJob, effect: Effect, *more: object) -> str:
    """A digest of what the user can change about a role's pods.

    It is not of the template, so that a new operator or new chart values restart nothing.
    """
    return digest([live_fields(job, effect, Effect.ROLL_AND_RESTART), job.secret, *more])


def live_fields(job: ManagedJob, *effects: Effect) -> Object:
    """The fields with one of these effects that the job sets, by path."""
    paths = (path for path, how in LIVE.items() if how in effects)
    values = {path: dig(job.given, *path.split(".")) for path in paths}
    return {path: value for path, value in values.items() if value or value == 0}


def template(
    job: ManagedJob, role: Role, spec: Object, own: Object, needs: dict[str, Needs]
) -> Object:
    """The template of a pod that holds the model, with the job's fields and templates in it."""
    side: Side = getattr(job.spec, role)
    names = [each["name"] for each in spec["containers"]]
    spec = merge(merge(common(job), _for_model(job, side), "spec"), spec, "spec")
    layers = {
        "the chart's podDefaults.all": job.config.pod_defaults.all,
        "the chart's podDefaults.gpu": job.config.pod_defaults.gpu if side.gpus else None,
        f"the chart's podDefaults.{role}": getattr(job.config.pod_defaults, role),
        "spec": _fields(job, role, side, names),
        "podTemplate": job.spec.pod_template,
        f"{role}.podTemplate": side.pod_template,
    }
    result = layered(job, spec, layers, own, omit={"vllm", "sidecar", "trainer"}.difference(names))
    if not side.gpus:  # first, as only CPUs that the user has given decide the threads
        result = on_cpu(result, default_threads=2 if role == "trainer" else 1)
    return resources.sized(result, needs, job.config.pod_resources)


def layered(
    job: ManagedJob,
    spec: Object,
    layers: dict[str, PodTemplate | None],
    own: Object,
    omit: Collection[str] = (),
) -> Object:
    """Lays `layers` over `spec`, and then `own` metadata. `omit` names other pods' containers."""
    queues = {key: value for key, value in job.seen.labels.items() if key.startswith(QUEUE_LABELS)}
    main = {"kubectl.kubernetes.io/default-container": spec["containers"][0]["name"]}
    result: Object = {"metadata": {"labels": queues, "annotations": main}, "spec": spec}
    for path, layer in layers.items():
        result = merge(result, layer or {}, path)
    result = merge(result, {"metadata": own}, "podTemplate")
    containers = dig(result, "spec", "containers") or []
    containers = [each for each in containers if each.get("name") not in omit]
    if not containers:
        raise TemplateError("podTemplate must not remove the containers")
    return result | {"spec": result["spec"] | {"containers": containers}}


def common(job: ManagedJob) -> Object:
    """The part of a pod's spec that every role has."""
    # By default Kubernetes waits five minutes for a lost node. Our pods are cheap to replace.
    tolerations = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
        for key in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    ]
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "imagePullSecrets": [{"name": name} for name in job.config.image_pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": 0,  # vLLM's image supports other users than root only in this group
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "tolerations": tolerations,
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }


def _for_model(job: ManagedJob, side: Side) -> Object:
    """What a pod that holds the model adds to that."""
    shm = {"medium": "Memory", "sizeLimit": f"{max(8, 2 * side.gpus)}Gi"}
    # With no learner, a trainer may still need the node to which its run's volume is bound.
    tolerates = side.gpus or (job.spec.standalone and side is job.spec.trainer)
    return {
        "tolerations": [GPU_TOLERATION] if tolerates else [],
        "volumes": [{"name": "shm", "emptyDir": shm}],
        **(gpu.sharing(job) if side.gpus else {}),
    }


def _fields(job: ManagedJob, role: Role, side: Side, names: list[str]) -> Object:
    """The layer that `env` and the role's `resources` make."""
    env = [variable.model_dump(mode="json", exclude_defaults=True) for variable in job.spec.env]
    env = [each | {"value": literal(each["value"])} if "value" in each else each for each in env]
    containers: list[Object] = [{"name": name, "env": env} for name in names]
    containers.append({"name": MAIN[role], "resources": gpu.resources(job, side)})
    return {"spec": {"containers": containers}}


def on_cpu(template: Object, default_threads: int) -> Object:
    """Hides the node's GPUs from the main container, and limits its threads to its own CPUs."""
    main, *others = template["spec"]["containers"]
    cpus = dig(main, "resources", "limits", "cpu") or dig(main, "resources", "requests", "cpu")
    try:
        threads = max(1, int(float(str(cpus or default_threads).replace("m", "e-3"))))
    except (ValueError, OverflowError):
        raise TemplateError(f"container {main['name']} cannot have {cpus!r} CPUs") from None
    env = variables({"OMP_NUM_THREADS": str(threads), "NVIDIA_VISIBLE_DEVICES": "void"})
    containers = [merge({"env": env}, main, "container"), *others]
    return template | {"spec": template["spec"] | {"containers": containers}}
