"""`rljob submit`: ships the manifest's folder, and applies the job."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from rljob.api import manifest as manifests
from rljob.api.manifest import GROUP
from rljob.cli import archive as archives
from rljob.cli.checks.origins import check_origins
from rljob.cli.cluster.kubectl import IMMUTABLE, Cluster, ClusterJob, ImmutableChange, Object
from rljob.cli.cluster.submission import APPLY, DRY_RUN, Submission
from rljob.cli.overrides import Override, override_job
from rljob.core.errors import JobError, Reason
from rljob.core.text import plain, size

MOST_LISTED = 40


def submit(manifest: Path, cluster: Cluster, name: str | None, overrides: Sequence[str]) -> None:
    body, others = manifests.read(manifest)
    if name and isinstance(metadata := body.get("metadata") or {}, dict):
        body["metadata"] = metadata | {"name": name}
    job, body = override_job(body, list(map(Override.parse, overrides)), manifest)
    name, spec = job.metadata.name, job.spec
    cluster = _in_namespace(cluster, job.metadata.namespace)

    named = [(each.get("kind"), (each.get("metadata") or {}).get("name")) for each in others]
    brings_code = spec.code and (spec.code.url or ("ConfigMap", spec.code.config_map) in named)
    archive = None if brings_code else archives.pack(spec, manifest)
    new = Submission.with_code(body, archive.data, archive.digest) if archive else Submission(body)

    found = cluster.get("rljobs", name)
    before = ClusterJob(found) if found else None
    if before:
        _check_change(cluster, before, new.body)
    else:
        check_origins(spec, manifest.parent, cluster, shipped=bool(archive))
    new.check(cluster)  # nothing is written unless all would be accepted
    if others:
        beside = {"apiVersion": "v1", "kind": "List", "items": others}
        cluster.call(*APPLY, DRY_RUN, body=beside)
        cluster.call(*APPLY, body=beside)
    after = new.apply(cluster)
    if archive:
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
