"""A job's Services and its NetworkPolicy."""

from rljob.api.wire import CHAT_PORT, COORDINATOR_PORT, SIDECAR_PORT
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Object


def leader_url(job: ManagedJob, port: int = COORDINATOR_PORT) -> str:
    """The leader's address. Its Service is headless, so that leads to every port of the pod."""
    return f"http://{job.name}-trainer.{job.namespace}.svc:{port}"


def chat_url(job: ManagedJob) -> str:
    return f"http://{job.name}-chat.{job.namespace}.svc:{CHAT_PORT}/v1"


def services(job: ManagedJob) -> list[Object]:
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
    leader = _service(job, "trainer", "trainer", COORDINATOR_PORT, **headless)
    return [leader, _service(job, "chat", "inference", CHAT_PORT)]


def _service(job: ManagedJob, name: str, role: str, port: int, **more: object) -> Object:
    spec = {"selector": job.labels(role), "ports": [{"name": "http", "port": port}], **more}
    return job.child("Service", f"{job.name}-{name}", role, spec=spec)


def network_policy(job: ManagedJob) -> Object:
    """Who may reach the pods. Where a job's own code needs to connect is not ours to know."""
    own = {"podSelector": {"matchLabels": job.labels()}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": job.config.namespace}},
        "podSelector": {"matchLabels": job.config.pod_labels},
    }
    group = [{"podSelector": {"matchLabels": job.labels(role)}} for role in ("trainer", "worker")]
    private = [{"port": COORDINATOR_PORT}, {"port": SIDECAR_PORT}]
    ingress: list[Object] = [
        {"from": [own, *job.config.metrics_from], "ports": private},
        {"from": group},  # Ray, NCCL and gloo choose their ports
        {"from": [operator], "ports": [{"port": COORDINATOR_PORT}]},
        {"from": [{"podSelector": {}}], "ports": [{"port": CHAT_PORT}]},
    ]
    spec = own | {"policyTypes": ["Ingress"], "ingress": ingress}
    return job.child("NetworkPolicy", f"{job.name}-rljob", spec=spec)
