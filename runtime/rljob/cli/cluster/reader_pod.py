"""A short-lived pod from which to read a run's storage when no trainer runs."""

import contextlib
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator

from rljob.api.manifest import GROUP
from rljob.api.workload import TemplateError, claim_of, merge
from rljob.cli.cluster.kubectl import CALL_SECONDS, Cluster, ClusterJob, Object
from rljob.core.errors import JobError, Reason

MOUNT = "/storage"
"""Where the claim is mounted, as in the trainer's pod."""
CONTAINER = "reader"
STOCK_IMAGE = "python:3.12-slim"
USER = 65532
IDLE = """
import fcntl, os, time
time.sleep(60)
fcntl.flock(os.open("/", os.O_RDONLY), fcntl.LOCK_EX)
"""
"""The pod's program. It ends with the last reader, so even a forgotten pod frees the volume."""
FATAL = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
"""Reasons for which a waiting container will not start."""
PLACEMENT = ("imagePullSecrets", "securityContext", "tolerations")
IDENTITY = ("serviceAccountName", "automountServiceAccountToken", "dnsConfig", "hostAliases")
CREDENTIAL_VOLUMES = {"secret", "projected", "configMap", "csi"}


@contextlib.contextmanager
def reader_pod(
    cluster: Cluster, location: str, job: ClusterJob | None, image: str | None, seconds: float
) -> Iterator[str]:
    """Run a reader pod for the length of the block, and yield its name."""
    claim = claim_of(location)
    node = _required_node(cluster, claim) if claim else None
    pod = _build(claim, job, _trainer_template(cluster, job) if job else {}, image, node)
    name = pod["metadata"]["name"]
    with _removed_afterwards(cluster, name):
        cluster.call("create", "--raw", cluster.path("pods"), "--filename=-", body=pod)
        _wait_until_running(cluster, name, seconds)
        yield name


def _build(
    claim: str | None, job: ClusterJob | None, template: Object, image: str | None, node: str | None
) -> Object:
    """Build the pod, with what it needs of the trainer's pod `template`."""
    given = template.get("spec", {})
    trainer: Object = next((c for c in given.get("containers", ()) if c["name"] == "trainer"), {})
    if not image and job and (images := job.status.images):  # the small one has no fsspec
        image = images.sidecar if claim else trainer.get("image", images.trainer)
    container: Object = {
        "name": CONTAINER,
        "image": image or STOCK_IMAGE,
        "command": ["python", "-c", IDLE],
        "resources": {
            "requests": {"cpu": "50m", "memory": "64Mi"},
            "limits": {"cpu": "1", "memory": "512Mi"},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec: Object = {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        **{key: given[key] for key in PLACEMENT if key in given},
    }
    locked = {"runAsNonRoot": True, "runAsUser": USER, "seccompProfile": {"type": "RuntimeDefault"}}
    # A real trainer that has no fixed user, as on OpenShift, has none for a reason.
    from_operator = f"{GROUP}/attempt" in template.get("metadata", {}).get("labels", {})
    spec["securityContext"] = ({} if from_operator else locked) | given.get("securityContext", {})
    name = f"{job.name if job else 'rljob'}-reader-{secrets.token_hex(3)}"
    # With the job's own labels, the operator would take it for a stray pod of the job's.
    metadata: Object = {"name": name, "labels": {f"{GROUP}/role": "reader"}}
    if job and "ttlSecondsAfterFinished" not in job.body["spec"]:
        metadata["ownerReferences"] = [job.reference]
    if claim:
        source = {"claimName": claim, "readOnly": True}
        spec["volumes"] = [{"name": "run", "persistentVolumeClaim": source}]
        container["volumeMounts"] = [{"name": "run", "mountPath": MOUNT, "readOnly": True}]
    else:
        _copy_credentials(template, trainer, metadata, spec, container)
    if node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        needed = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        spec["affinity"] = {"nodeAffinity": needed}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _copy_credentials(
    template: Object, trainer: Object, metadata: Object, spec: Object, container: Object
) -> None:
    """Give the pod the trainer's access to an object store: its account, files and variables."""
    given = template.get("spec", {})
    spec |= {key: given[key] for key in IDENTITY if key in given}
    spec["volumes"] = [
        volume
        for volume in given.get("volumes", ())
        if CREDENTIAL_VOLUMES & volume.keys() and volume["name"] not in ("settings", "code")
    ]
    kept = {volume["name"] for volume in spec["volumes"]}
    container["volumeMounts"] = [m for m in trainer.get("volumeMounts", ()) if m["name"] in kept]
    container["env"] = [v for v in trainer.get("env", ()) if not v["name"].startswith("RLJOB_")]
    container["envFrom"] = trainer.get("envFrom", [])
    for part in ("labels", "annotations"):
        for key, value in template.get("metadata", {}).get(part, {}).items():
            if key.startswith(("azure.workload.identity/", "iam.amazonaws.com/")):
                metadata.setdefault(part, {})[key] = value


def _trainer_template(cluster: Cluster, job: ClusterJob) -> Object:
    """The newest trainer's pod template, or else, as for a suspended job, one from the spec."""
    if newest := cluster.newest("jobs", job, "trainer"):
        return dict(newest["spec"]["template"])
    own = job.body["spec"]
    trainer = {"name": "trainer", "env": own.get("env", [])}
    if image := own["trainer"].get("image"):
        trainer["image"] = image
    template: Object = {"spec": {"containers": [trainer]}}
    for layer in (own.get("podTemplate", {}), own["trainer"].get("podTemplate", {})):
        with contextlib.suppress(TemplateError):  # a bad edit must not hide the results
            template = merge(template, layer, "podTemplate")
    return template


def _required_node(cluster: Cluster, name: str) -> str | None:
    """The node that the pod must run on, if a ReadWriteOnce claim is in use there."""
    if not (claim := cluster.get("persistentvolumeclaims", name)):
        message = f"there is no claim {name} in the namespace {cluster.namespace}"
        raise JobError(Reason.INVALID_STORAGE, message)
    if claim["status"].get("phase") != "Bound":  # our pod would choose its zone
        message = f"the claim {name} has no volume, so nothing is written yet"
        raise JobError(Reason.NO_RESULTS, message)
    if "ReadWriteMany" in claim["spec"]["accessModes"]:
        return None
    for pod in cluster.select("pods"):
        claims = (v.get("persistentVolumeClaim", {}) for v in pod["spec"].get("volumes", ()))
        live = pod["status"]["phase"] in ("Pending", "Running") and "nodeName" in pod["spec"]
        if live and any(each.get("claimName") == name for each in claims):
            return str(pod["spec"]["nodeName"])
    return None


@contextlib.contextmanager
def _removed_afterwards(cluster: Cluster, name: str) -> Iterator[None]:
    """Delete the pod after the block. A child does it when its pipe closes: after SIGKILL too."""
    delete = cluster.command("delete", "pod", name, "--ignore-not-found", "--wait=false")
    cleanup = subprocess.Popen(
        ["sh", "-c", 'read -r _; exec "$@"', "sh", *delete],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            cleanup.communicate(timeout=CALL_SECONDS)
    if cleanup.returncode != 0:
        print(f"warning: could not delete the pod {name}; it stops by itself", file=sys.stderr)


def _wait_until_running(cluster: Cluster, name: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while pod := cluster.get("pods", name):
        status = pod["status"]
        states = (each.get("state", {}) for each in status.get("containerStatuses", ()))
        stops = [state.get("waiting") or state.get("terminated") for state in states]
        if status["phase"] == "Running" and not any(stops):
            return
        unmet = [each for each in status.get("conditions", ()) if each["status"] == "False"]
        cause = next((each for each in (*stops, *unmet) if each), status)
        failed = status["phase"] in ("Failed", "Succeeded") or cause.get("reason") in FATAL
        if failed or time.monotonic() > deadline:
            why = cause.get("message") or cause.get("reason") or f"waited {seconds:.0f} s"
            raise JobError(Reason.READER_FAILED, f"the pod that reads the run did not start: {why}")
        time.sleep(0.3)
    raise JobError(Reason.READER_FAILED, "the pod that reads the run was deleted before it started")
