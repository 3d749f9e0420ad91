"""A short-lived pod from which to read a run's storage when no trainer runs."""

import contextlib
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator

from rljob.api.manifest import GROUP
from rljob.cli.cluster.kubectl import CALL_SECONDS, Cluster, ClusterJob, Object
from rljob.core.errors import JobError, Reason

SCHEME = "pvc://"
MOUNT = "/storage"
"""As in the trainer's pod."""
CONTAINER = "reader"
STOCK_IMAGE = "python:3.12-slim"
USER = 65532
IDLE = """
import fcntl, os, time
time.sleep(60)
fcntl.flock(os.open("/", os.O_RDONLY), fcntl.LOCK_EX)
"""
"""Ends once no reader is left, which frees the volume even if nobody deletes the pod."""
HOPELESS = (
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "CreateContainerConfigError",
)
PLACEMENT = ("imagePullSecrets", "securityContext", "tolerations")
IDENTITY = ("serviceAccountName", "automountServiceAccountToken", "dnsConfig", "hostAliases")
CREDENTIAL_VOLUMES = {"secret", "projected", "configMap", "csi"}


def claim_of(location: str) -> str | None:
    return location.removeprefix(SCHEME).partition("/")[0] if location.startswith(SCHEME) else None


def path_in_pod(location: str) -> str:
    claim = claim_of(location)
    return location.replace(f"{SCHEME}{claim}", MOUNT, 1) if claim else location


@contextlib.contextmanager
def reader_pod(
    cluster: Cluster, location: str, job: ClusterJob | None, image: str | None, seconds: float
) -> Iterator[str]:
    """Its name, once it runs."""
    claim = claim_of(location)
    node = _node_with(cluster, claim) if claim else None
    pod = build(location, job, _trainer_template(cluster, job) if job else {}, image, node)
    name = pod["metadata"]["name"]
    with _removed_afterwards(cluster, name):
        cluster.call("create", "--raw", cluster.path("pods"), "--filename=-", body=pod)
        _wait_until_running(cluster, name, seconds)
        yield name


def build(
    location: str, job: ClusterJob | None, template: Object, image: str | None, node: str | None
) -> Object:
    """It takes from the trainer's `template` what it needs to read what the trainer wrote."""
    given, claim = template.get("spec", {}), claim_of(location)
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
    whole = f"{GROUP}/attempt" in template.get("metadata", {}).get("labels", {})
    spec["securityContext"] = ({} if whole else locked) | given.get("securityContext", {})
    name = f"{job.metadata['name'] if job else 'rljob'}-reader-{secrets.token_hex(3)}"
    # With the job's own labels, the operator would take it for a stray pod of the job's.
    metadata: Object = {"name": name, "labels": {f"{GROUP}/role": "reader"}}
    if job and "ttlSecondsAfterFinished" not in job.body["spec"]:
        metadata["ownerReferences"] = [job.reference]
    if claim:
        source = {"claimName": claim, "readOnly": True}
        spec["volumes"] = [{"name": "run", "persistentVolumeClaim": source}]
        container["volumeMounts"] = [{"name": "run", "mountPath": MOUNT, "readOnly": True}]
    else:
        _lend_credentials(template, trainer, metadata, spec, container)
    if node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        needed = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        spec["affinity"] = {"nodeAffinity": needed}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _lend_credentials(
    template: Object, trainer: Object, metadata: Object, spec: Object, container: Object
) -> None:
    """An object store's may come from variables, files, the account, or a label or annotation."""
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
    """The newest trainer's. A suspended job has none, and then its spec must do."""
    if newest := cluster.newest("jobs", job, "trainer"):
        return dict(newest["spec"]["template"])
    own = job.body["spec"]
    trainer = {"name": "trainer", "env": own.get("env", [])}
    if image := own["trainer"].get("image"):
        trainer["image"] = image
    metadata: Object = {}
    spec: Object = {}
    for layer in (own.get("podTemplate", {}), own["trainer"].get("podTemplate", {})):
        metadata |= layer.get("metadata", {})
        spec |= layer.get("spec", {})
        for each in layer.get("spec", {}).get("containers", ()):
            if each["name"] == "trainer":
                trainer |= each | {"env": trainer["env"] + each.get("env", [])}
    return {"metadata": metadata, "spec": spec | {"containers": [trainer]}}


def _node_with(cluster: Cluster, name: str) -> str | None:
    """A ReadWriteOnce claim that is in use can be mounted only on the same node."""
    if not (claim := cluster.get("persistentvolumeclaims", name)):
        message = f"there is no claim {name} in the namespace {cluster.namespace}"
        raise JobError(Reason.INVALID_STORAGE, message)
    if claim["status"].get("phase") != "Bound":  # our pod would choose its zone
        raise JobError(
            Reason.NO_RESULTS, f"the claim {name} has no volume, so nothing is written yet"
        )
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
    """A process of its own deletes the pod when our pipe to it closes: after SIGKILL too."""
    delete = cluster.command("delete", "pod", name, "--ignore-not-found", "--wait=false")
    janitor = subprocess.Popen(
        ["sh", "-c", 'read -r _; exec "$@"', "sh", *delete],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    created = False
    try:
        yield
        created = True
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            janitor.communicate(timeout=CALL_SECONDS)
        if created and janitor.returncode != 0:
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
        hopeless = status["phase"] in ("Failed", "Succeeded") or cause.get("reason") in HOPELESS
        if hopeless or time.monotonic() > deadline:
            why = cause.get("message") or cause.get("reason") or f"waited {seconds:.0f} s"
            raise JobError(Reason.READER_FAILED, f"the pod that reads the run did not start: {why}")
        time.sleep(0.3)
    raise JobError(Reason.READER_FAILED, "the pod that reads the run was deleted before it started")
