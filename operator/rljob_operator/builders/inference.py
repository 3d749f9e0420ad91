"""The inference StatefulSet: stock vLLM on loopback, behind our sidecar."""

from rljob.api.engine import adapter_slots, engine_command, engine_environment
from rljob.api.live import Effect
from rljob.api.wire import CHAT_PORT, CHAT_TOKEN_VARIABLE, ENGINE_PORT, SIDECAR_PORT, TOKEN_VARIABLE
from rljob_operator.builders import network, pod
from rljob_operator.builders.storage import ClaimMounts
from rljob_operator.job import ManagedJob
from rljob_operator.objects import REVISION, Object

ADAPTERS = "/adapters"
START_SECONDS = 6 * 3600  # to wait for the trainer, and then to download the model


def revision(job: ManagedJob) -> str:
    """Changes when the replicas must be replaced."""
    spec = job.spec
    divides_gpu = spec.shared_gpu and not spec.inference.gpu_memory_fraction
    shares = spec.inference.replicas if divides_gpu else None
    return pod.revision(job, Effect.ROLL, adapter_slots(spec), shares)


def stateful_set(job: ManagedJob) -> Object:
    claims, name, labels = ClaimMounts(job), f"{job.name}-inference", job.labels("inference")
    pod_spec = {
        "containers": [_vllm(job, claims), _sidecar(job)],
        "volumes": [{"name": "adapters", "emptyDir": {}}, *claims.volumes],
        "terminationGracePeriodSeconds": 30,
    }
    own = {"labels": labels, "annotations": {REVISION: revision(job)}}
    spec = {
        "replicas": job.spec.inference.replicas,
        "serviceName": name,
        "selector": {"matchLabels": labels},
        "podManagementPolicy": "Parallel",
        # With a partition, a deleted pod always comes back at the newest revision.
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
        "revisionHistoryLimit": 1,
        "template": pod.template(job, "inference", pod_spec, own),
    }
    result = job.child("StatefulSet", name, "inference", spec=spec)
    result["metadata"]["annotations"] = own["annotations"]
    return result


def _vllm(job: ManagedJob, claims: ClaimMounts) -> Object:
    listen = ["--host=127.0.0.1", f"--port={ENGINE_PORT}"]
    command = engine_command(job.spec, vllm="vllm", folder=ADAPTERS, listen=listen)
    return pod.container(
        job,
        "vllm",
        job.spec.inference.image or job.images.vllm,
        pod.variables(engine_environment(job.spec) | claims.environment),
        [{"name": "adapters", "mountPath": ADAPTERS, "readOnly": True}, *claims.mounts],
        command=[pod.literal(word) for word in command],
        # The kubelet cannot reach loopback, so the sidecar answers for vLLM.
        startupProbe=pod.probe(SIDECAR_PORT, "/engine/healthz", 2, START_SECONDS // 2),
        livenessProbe=pod.probe(SIDECAR_PORT, "/engine/healthz", 10, 6),
        lifecycle={"preStop": {"sleep": {"seconds": 5}}},  # while the sidecar drains
    )


def _sidecar(job: ManagedJob) -> Object:
    env = pod.identity()
    env += [pod.token(job, TOKEN_VARIABLE, "job"), pod.token(job, CHAT_TOKEN_VARIABLE, "chat")]
    command = [
        *("python", "-m", "rljob.sidecar"),
        *pod.IDENTITY_FLAGS,
        f"--coordinator={network.leader_url(job)}",
        f"--folder={ADAPTERS}",
        *(["--routing"] if job.spec.router_replay.enabled else []),
    ]
    return pod.container(
        job,
        "sidecar",
        job.images.sidecar,
        env,
        [{"name": "adapters", "mountPath": ADAPTERS}],
        command=command,
        ports=[
            {"name": "sidecar", "containerPort": SIDECAR_PORT},
            {"name": "chat", "containerPort": CHAT_PORT},
        ],
        resources={"requests": {"cpu": "100m", "memory": "192Mi"}},
        readinessProbe=pod.probe(SIDECAR_PORT, "/readyz", 2, 2),
        livenessProbe=pod.probe(SIDECAR_PORT, "/healthz", 10, 12),
    )
