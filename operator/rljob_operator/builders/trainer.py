"""The trainer's Jobs: the leader's, and the workers'. Each attempt has its own, unchanging."""

import json

from rljob.api.engine import trainer_memory_fraction
from rljob.api.group import GROUP_PORT, GROUP_TOKEN_VARIABLE
from rljob.api.live import Effect
from rljob.api.wire import COORDINATOR_PORT, TOKEN_VARIABLE
from rljob_operator.builders import network, pod, settings, storage
from rljob_operator.builders.merge import merge
from rljob_operator.job import ManagedJob
from rljob_operator.objects import (
    ATTEMPT_LABEL,
    DISRUPTIONS,
    FIRST_STEP,
    LAYOUT,
    RESTARTS,
    REVISION,
    Object,
)

SETTINGS = "/etc/rljob"
STORAGE = "/storage"
CODE = "/code"


def revision(job: ManagedJob) -> str:
    return pod.revision(job, Effect.RESTART, *filter(None, [trainer_memory_fraction(job.spec)]))


def trainer_job(job: ManagedJob, attempt: int, restarts: int, disruptions: int = 0) -> Object:
    # The counts travel with the Job, so that one write both restarts and counts.
    counts = {RESTARTS: restarts, DISRUPTIONS: disruptions, FIRST_STEP: job.status.step}
    return _job(job, "trainer", attempt, _leader(job, attempt), counts, backoffLimit=0)


def worker_job(job: ManagedJob, attempt: int, disruptions: int = 0) -> Object | None:
    if not (count := job.spec.trainer.replicas - 1):
        return None
    # With a limit for each index, Kubernetes neither replaces a worker nor deletes the others, and
    # it records which are gone. So the pods show what ended the attempt.
    shape = {"completionMode": "Indexed", "completions": count, "parallelism": count}
    counts = {
        DISRUPTIONS: disruptions,
        FIRST_STEP: job.status.step,
    }  # for when the leader's Job is gone
    pod_spec = _worker(job, attempt)
    return _job(job, "worker", attempt, pod_spec, counts, backoffLimitPerIndex=0, **shape)


def _job(
    job: ManagedJob,
    role: str,
    attempt: int,
    pod_spec: Object,
    counts: dict[str, int],
    **spec: object,
) -> Object:
    """It restarts nothing: that is for the operator."""
    labels = job.labels(role) | {ATTEMPT_LABEL: str(attempt)}
    annotations = {REVISION: revision(job), LAYOUT: json.dumps(settings.layout(job))}
    # The grace is for the leader to write a checkpoint, which the workers stay for.
    pod_spec = pod_spec | {"restartPolicy": "Never", "terminationGracePeriodSeconds": 120}
    template = pod.template(job, "trainer", pod_spec, labels, revision(job))
    spec["template"] = merge(template, {"metadata": {"annotations": annotations}}, "podTemplate")
    result = job.child("Job", f"{job.name}-{role}-{attempt}", spec=spec)
    result["metadata"]["labels"] |= labels
    result["metadata"]["annotations"] = annotations | {key: str(n) for key, n in counts.items()}
    return result


def _leader(job: ManagedJob, attempt: int) -> Object:
    spec, location, claims = job.spec, storage.location(job), storage.ClaimMounts(job)
    claims.mount(location, STORAGE)
    claims.mount(spec.checkpoint.resume_from, settings.RESUME_FROM, read_only=True)
    claims.mount(spec.lora.init_from, settings.INIT_FROM, read_only=True)
    command = [
        *("python", "-m", "rljob.coordinator"),
        f"--settings={SETTINGS}/{settings.FILE}",
        f"--output={storage.path(location, STORAGE)}",
        f"--location={location}",
        f"--attempt={attempt}",
        "--termination-log=/dev/termination-log",
    ]
    maps = [("settings", settings.name(job), SETTINGS)]
    if spec.code and spec.code.config_map:
        maps.append(("code", spec.code.config_map, CODE))
        command.append(f"--code={CODE}")
    command = [pod.literal(word) for word in command]
    env = [pod.token(job, TOKEN_VARIABLE, "job"), *pod.variables(claims.environment)]
    if spec.trainer.ranks > 1:
        command.append("--ray-host=$(RLJOB_POD_IP)")
        env += _group_variables(job)
    mounts = [{"name": volume, "mountPath": at, "readOnly": True} for volume, _, at in maps]
    port = {"name": "coordinator", "containerPort": COORDINATOR_PORT}
    volumes = [{"name": volume, "configMap": {"name": of}} for volume, of, _ in maps]
    return {
        "containers": [_container(job, command, env, [*mounts, *claims.mounts], port)],
        "volumes": [*volumes, *claims.volumes],
    }


def _worker(job: ManagedJob, attempt: int) -> Object:
    """It needs only the model. The leader sends it all else."""
    claims = storage.ClaimMounts(job)
    command = [
        *("python", "-m", "rljob.ray.worker"),
        f"--leader={network.leader_url(job, GROUP_PORT)}",
        f"--attempt={attempt}",
        "--name=$(RLJOB_POD_NAME)",
        "--host=$(RLJOB_POD_IP)",
        "--termination-log=/dev/termination-log",
    ]
    env = [*_group_variables(job), *pod.variables(claims.environment)]
    port = {"name": "group", "containerPort": GROUP_PORT}
    container = _container(job, command, env, claims.mounts, port)
    return {"containers": [container], "volumes": claims.volumes}


def _group_variables(job: ManagedJob) -> list[Object]:
    return [*pod.identity(), pod.token(job, GROUP_TOKEN_VARIABLE, "group")]


def _container(
    job: ManagedJob, command: list[str], env: list[Object], mounts: list[Object], port: Object
) -> Object:
    return pod.container(
        job,
        "trainer",
        job.spec.trainer.image or job.images.trainer,
        env,
        mounts,
        command=command,
        ports=[port],
        readinessProbe=pod.probe(port["containerPort"], "/healthz", 2, 5),
        livenessProbe=pod.probe(port["containerPort"], "/healthz", 10, 30),
    )
