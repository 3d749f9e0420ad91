"""`rljob submit`: ships the manifest's folder, and applies the job."""

import base64
import dataclasses
import shlex
from pathlib import Path

from rljob.api import manifest as manifests
from rljob.api.manifest import ARCHIVE, GROUP, KIND
from rljob.cli import archive as archives
from rljob.cli.checks.origins import check_origins
from rljob.cli.cluster.kubectl import IMMUTABLE, Cluster, ClusterJob, ImmutableChange, Object
from rljob.core.errors import JobError, Reason
from rljob.core.text import plain, size

APPLY = ("apply", "--filename=-", "--output=json")
# A client-side apply would also copy the archive into an annotation, which holds only 256 KiB.
SHIP = (*APPLY, "--server-side", "--force-conflicts", "--field-manager=rljob")
DRY_RUN = "--dry-run=server"
MOST_LISTED = 40


def submit(manifest: Path, cluster: Cluster, name: str | None) -> None:
    job, objects = manifests.read(manifest)
    (body,) = (each for each in objects if each.get("kind") == KIND)
    others = [each for each in objects if each is not body]
    if name:
        body["metadata"]["name"] = name
        job = manifests.parse(body)
    name, spec = job.metadata.name, job.spec
    cluster = _in_namespace(cluster, job.metadata.namespace)

    named = [(each.get("kind"), (each.get("metadata") or {}).get("name")) for each in others]
    brings_code = spec.code and (spec.code.url or ("ConfigMap", spec.code.config_map) in named)
    config_map = None
    if archive := None if brings_code else archives.pack(spec, manifest):
        config_map = _config_map(name, archive)
        code = {"configMap": config_map["metadata"]["name"]}
        body["spec"]["code"] = (body["spec"].get("code") or {}) | code

    found = cluster.get("rljobs", name)
    before = ClusterJob(found) if found else None
    if before:
        _check_change(cluster, before, body)
    else:
        check_origins(spec, manifest.parent, cluster, shipped=bool(archive))
    # Nothing is written unless all would be accepted. The job comes before its archive, which so
    # has its owner from the start, and is never left behind.
    if others:
        beside = {"apiVersion": "v1", "kind": "List", "items": others}
        cluster.call(*APPLY, DRY_RUN, body=beside)
        cluster.call(*APPLY, DRY_RUN, body=body)
    if config_map:
        cluster.call(*SHIP, DRY_RUN, body=config_map)
    if others:
        cluster.call(*APPLY, body=beside)
    after = ClusterJob(cluster.call(*APPLY, body=body))
    if archive and config_map:
        config_map["metadata"]["ownerReferences"] = [after.reference]
        cluster.call(*SHIP, body=config_map)
        _list(f"Shipped ({size(len(archive.data))})", [*archive.selection.files])
        _list("Left out", archive.selection.left_out)
        _list("Left out, as likely secrets", archive.selection.secrets)

    print(f"rljob.{GROUP}/{name} {_outcome(before, after)}")
    if after.status.finished:
        print(f"It has already {after.status.phase.lower()}. To train again, use --name")
    else:
        print(f"Follow it with: {shlex.join(['kubectl', 'rljob', 'watch', name, *cluster.flags])}")


def _list(title: str, names: list[str]) -> None:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    if names:
        print(plain(f"{title}: {', '.join(names[:MOST_LISTED])}{more}"))


def _in_namespace(cluster: Cluster, written: str | None) -> Cluster:
    if written and cluster.chosen_namespace not in (None, written):
        message = f"metadata.namespace is {written}, but --namespace is {cluster.chosen_namespace}"
        raise JobError(Reason.INVALID_MANIFEST, message)
    return dataclasses.replace(cluster, chosen_namespace=written) if written else cluster


def _config_map(job: str, archive: archives.Archive) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": f"{job}-code-{archive.digest}", "labels": {f"{GROUP}/job": job}},
        "immutable": True,
        "binaryData": {ARCHIVE: base64.b64encode(archive.data).decode()},
    }


def _check_change(cluster: Cluster, before: ClusterJob, body: Object) -> None:
    name = before.name
    if "deletionTimestamp" in before.metadata:
        message = f"{name} is still being deleted. Submit again once it has gone"
        raise JobError(Reason.DELETING, message)
    delete = shlex.join(["kubectl", "delete", "rljob", name, *cluster.flags])
    remedy = f"Start a new run with --name, or first `{delete}`"
    if before.status.checkpoint and before.status.output:
        where = before.status.output.location
        remedy += f". To go on from this run's checkpoint, set checkpoint.resumeFrom: {where}"

    def code(job: Object) -> object:
        return (job["spec"].get("code") or {}).get("configMap")

    def run(job: Object) -> Object:
        return {**job["spec"], "ttlSecondsAfterFinished": None}

    if code(before.body) != code(body):
        problem = f"the files differ from those that {name} began with, and a run keeps its code"
    else:
        try:
            applied = cluster.call(*APPLY, DRY_RUN, body=body)
        except ImmutableChange as error:
            fields = IMMUTABLE.findall(error.message)
            problem = f"{', '.join(fields)} cannot change once {name} exists"
        else:
            if not before.status.finished or run(applied) == run(before.body):
                return
            problem = f"{name} has {before.status.phase.lower()}, so a change would do nothing"
    raise JobError(Reason.INVALID_CHANGE, f"{problem}. {remedy}")


def _outcome(before: ClusterJob | None, after: ClusterJob) -> str:
    def given(job: ClusterJob) -> list[object]:
        return [job.metadata.get(key) for key in ("generation", "labels", "annotations")]

    if not before:
        return "created"
    return "unchanged" if given(before) == given(after) else "configured"
