"""A short-lived pod from which to read a run's storage when no trainer runs."""

import contextlib
import sys
from typing import Any

from rljob.api.manifest import GROUP, READER_IMAGE, READER_SECRETS
from rljob.api.workload import TemplateError, claim_of, merge
from rljob.cli.cluster.kubectl import CLAIMS, Cluster, ClusterJob, Object
from rljob.cli.cluster.temporary_pod import LOCKED, idle_pod, mount_claim, running
from rljob.core.errors import JobError, Reason
from rljob.core.redact import MASK

CONTAINER = "reader"
PLACEMENT = ("imagePullSecrets", "securityContext", "tolerations")
IDENTITY = ("serviceAccountName", "automountServiceAccountToken", "dnsConfig", "hostAliases")
CREDENTIAL_VOLUMES = {"secret", "projected", "configMap", "csi"}
OF_STORES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_")
BY_URL = "To read the run with this computer's credentials, name it by its URL"


def reader_pod(
    cluster: Cluster, location: str, job: ClusterJob | None, image: str | None, seconds: float
) -> contextlib.AbstractContextManager[str]:
    """Run a reader pod for the length of the block, and yield its name."""
    if job and job.gone and MASK in location:
        message = f"the record of {job.run_id} lacks the secret in {location}. {BY_URL}"
        raise JobError(Reason.INVALID_STORAGE, message)
    name = claim_of(location)
    claim = _bound_claim(cluster, name) if name else None
    noted = claim["metadata"].get("annotations", {}) if claim else {}
    image = image or (None if job else noted.get(READER_IMAGE))
    template = _trainer_template(cluster, job) if job else {}
    if job and job.gone:
        if not claim:
            _warn_of_masks(job, template)
        template = _without_masks(template)
    pod = _build(job, template, image, on_claim=bool(claim))
    if secrets := noted.get(READER_SECRETS, "").split():
        pod["spec"].setdefault("imagePullSecrets", [{"name": name} for name in secrets])
    if claim:
        mount_claim(cluster, pod, claim, read_only=True)
    return running(cluster, pod, "the pod that reads the run", seconds)


def _build(
    job: ClusterJob | None, template: Object, image: str | None, *, on_claim: bool
) -> Object:
    """Build the pod, with what it needs of the trainer's pod `template`."""
    given = template.get("spec", {})
    trainer: Object = next((c for c in given.get("containers", ()) if c["name"] == "trainer"), {})
    if not image and job and (images := job.status.images):  # the small one has no fsspec
        image = images.sidecar if on_claim else trainer.get("image", images.trainer)
    pod = idle_pod(job.name if job else "rljob", CONTAINER, image)
    metadata, spec = pod["metadata"], pod["spec"]
    spec |= {key: given[key] for key in PLACEMENT if key in given}
    # A real trainer that has no fixed user, as on OpenShift, has none for a reason.
    from_operator = f"{GROUP}/attempt" in template.get("metadata", {}).get("labels", {})
    spec["securityContext"] = ({} if from_operator else LOCKED) | given.get("securityContext", {})
    if job and not job.gone and "ttlSecondsAfterFinished" not in job.body["spec"]:
        metadata["ownerReferences"] = [job.reference]
    if not on_claim:
        _copy_credentials(template, trainer, metadata, spec, spec["containers"][0])
    return pod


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
    if account := job.status.service_account:  # which may be from the chart's podDefaults
        template["spec"]["serviceAccountName"] = account
    for layer in (own.get("podTemplate", {}), own["trainer"].get("podTemplate", {})):
        with contextlib.suppress(TemplateError):  # a bad edit must not hide the results
            template = merge(template, layer, "podTemplate")
    return template


def _without_masks(value: Any) -> Any:
    """A part of a record, without the fields and the items, such as variables, that it hides."""

    def is_masked(one: Any) -> bool:
        one = one.get("value") if isinstance(one, dict) else one
        return isinstance(one, str) and MASK in one

    if isinstance(value, dict):
        return {key: _without_masks(one) for key, one in value.items() if not is_masked(one)}
    if isinstance(value, list):
        return [_without_masks(one) for one in value if not is_masked(one)]
    return value


def _warn_of_masks(job: ClusterJob, template: Object) -> None:
    trainers = (one for one in template["spec"]["containers"] if one["name"] == "trainer")
    masked = (v["name"] for c in trainers for v in c.get("env", ()) if MASK in v.get("value", ""))
    if names := ", ".join(name for name in masked if name.startswith(OF_STORES)):
        print(f"warning: the record of {job.run_id} lacks {names}. {BY_URL}", file=sys.stderr)


def _bound_claim(cluster: Cluster, name: str) -> Object:
    if not (claim := cluster.get(CLAIMS, name)):
        message = f"there is no claim {name} in the namespace {cluster.namespace}"
        raise JobError(Reason.INVALID_STORAGE, message)
    if claim["status"].get("phase") != "Bound":  # our pod would choose its zone
        message = f"the claim {name} has no volume, so nothing is written yet"
        raise JobError(Reason.NO_RESULTS, message)
    return claim
