"""The trainer's Job. There is one for each attempt, and it never changes."""

from rljob.api.live import Effect
from rljob.api.wire import COORDINATOR_PORT, TOKEN_VARIABLE
from rljob_operator.builders import pod, settings, storage
from rljob_operator.job import Job
from rljob_operator.objects import ATTEMPT_LABEL, FIRST_STEP, RESTARTS, REVISION, SETBACKS, Object

SETTINGS = "/etc/rljob"
STORAGE = "/storage"
CODE = "/code"


def revision(job: Job) -> str:
    return pod.revision(job, Effect.RESTART)


def trainer_job(job: Job, attempt: int, restarts: int, setbacks: int = 0) -> Object:
    labels = job.labels("trainer") | {ATTEMPT_LABEL: str(attempt)}
    spec = {
        "backoffLimit": 0,  # restarts are the operator's
        "template": pod.template(job, "trainer", _pod(job, attempt), labels, revision(job)),
    }
    result = job.child("Job", f"{job.name}-trainer-{attempt}", spec=spec)
    result["metadata"]["labels"] |= labels
    # The counts travel with the Job, so that one write both restarts and counts.
    result["metadata"]["annotations"] = {
        REVISION: revision(job),
        RESTARTS: str(restarts),
        SETBACKS: str(setbacks),
        FIRST_STEP: str(job.status.step),
    }
    return result


def _pod(job: Job, attempt: int) -> Object:
    spec, location, claims = job.spec, storage.location(job), storage.Claims(job)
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
    container = pod.container(
        job,
        "trainer",
        spec.trainer.image or job.images.trainer,
        [pod.token(job, TOKEN_VARIABLE, "job"), *pod.variables(claims.environment)],
        [*({"name": v, "mountPath": at, "readOnly": True} for v, _, at in maps), *claims.mounts],
        command=[pod.literal(word) for word in command],
        ports=[{"name": "coordinator", "containerPort": COORDINATOR_PORT}],
        readinessProbe=pod.probe(COORDINATOR_PORT, "/healthz", 2, 5),
        livenessProbe=pod.probe(COORDINATOR_PORT, "/healthz", 10, 30),
    )
    return {
        "containers": [container],
        "volumes": [
            *({"name": v, "configMap": {"name": of}} for v, of, _ in maps),
            *claims.volumes,
        ],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 120,  # to write a checkpoint
    }
