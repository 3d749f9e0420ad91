"""The runs in a namespace: its RLJobs, and what is left of those that are gone."""

import json
from dataclasses import dataclass
from datetime import datetime

from rljob.api.manifest import GROUP, SWEEP_LABEL
from rljob.api.workload import CLAIM_SCHEME
from rljob.cli.cluster.kubectl import CLAIMS, Cluster, ClusterJob, Object, job_name
from rljob.core.redact import redact, redact_for_pods

SWEEP = "sweep/"
JOB_LABEL, UID_LABEL, ROLE_LABEL = (f"{GROUP}/{key}" for key in ("job", "uid", "role"))
RECORD, RECORD_KEY = "record", "job.json"


@dataclass(frozen=True)
class ClusterRun:
    """A run, with whichever of its objects exist."""

    id: str
    """The name of its folder and of its own claim, which no later job of its name shares."""
    job: ClusterJob | None
    """Its RLJob, or else the one in its record."""
    claim: Object | None
    """The claim that the operator made for it."""
    record: Object | None
    """The ConfigMap in which `submit --replace` has kept its RLJob, without its secrets."""

    @property
    def live_job(self) -> ClusterJob | None:
        return None if not self.job or self.job.gone else self.job

    @property
    def name(self) -> str:
        """What names it in a command."""
        return self.live_job.name if self.live_job else self.id

    @property
    def location(self) -> str | None:
        if self.job and self.job.status.output:
            return self.job.status.output.location
        return f"{CLAIM_SCHEME}{self.id}/{self.id}" if self.claim else None

    @property
    def sweep(self) -> str | None:
        return dict(self._metadata.get("labels", {})).get(SWEEP_LABEL)

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self._metadata["creationTimestamp"])

    @property
    def _metadata(self) -> Object:
        return self.job.metadata if self.job else dict((self.claim or {})["metadata"])


def cluster_runs(cluster: Cluster) -> list[ClusterRun]:
    """All runs in the namespace, oldest first."""
    jobs = {job.run_id: job for job in map(ClusterJob, cluster.select("rljobs"))}
    claims = {
        claim["metadata"]["name"]: claim
        for claim in cluster.select(CLAIMS, f"{JOB_LABEL},{UID_LABEL}")
        if _is_runs_own(claim) and "deletionTimestamp" not in claim["metadata"]
    }
    records = {}
    for record in cluster.select("configmaps", f"{ROLE_LABEL}={RECORD}"):
        if job := _recorded(record):
            records[job.run_id] = record
            jobs.setdefault(job.run_id, job)
    runs = (ClusterRun(id, jobs.get(id), claims.get(id), records.get(id)) for id in jobs | claims)
    return sorted(runs, key=lambda run: (run.created, run.name))


def named(runs: list[ClusterRun], text: str) -> list[ClusterRun]:
    """The run of this name, if any: a job, or else one by its id."""
    jobs = [run for run in runs if run.live_job and run.name == job_name(text)]
    return jobs or [run for run in runs if run.id == text]


def swept(runs: list[ClusterRun], text: str) -> list[ClusterRun]:
    """The runs of the sweep of this name."""
    return [run for run in runs if run.sweep == text.removeprefix(SWEEP)]


def record_of(job: ClusterJob, claim: Object | None) -> Object:
    """A ConfigMap from which a job's results can be found and read once the job is gone."""
    kept = ("name", "uid", "labels", "creationTimestamp")
    body = job.body | {"metadata": {key: job.metadata[key] for key in kept if key in job.metadata}}
    body["spec"] = redact_for_pods(body["spec"])
    body["status"] = json.loads(json.dumps(body.get("status", {})), object_hook=_redact_texts)
    # With the job's uid as a label, the operator would take it for a stray child of the job's.
    metadata: Object = {
        "name": f"{job.run_id}-{RECORD}",
        "labels": {JOB_LABEL: job.name, ROLE_LABEL: RECORD},
    }
    if claim:  # so that it goes with the results
        owner = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "name": job.run_id}
        metadata["ownerReferences"] = [owner | {"uid": claim["metadata"]["uid"]}]
    data = {RECORD_KEY: json.dumps(body, ensure_ascii=False, separators=(",", ":"))}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def _redact_texts(fields: Object) -> Object:
    return {key: redact(one) if isinstance(one, str) else one for key, one in fields.items()}


def _recorded(record: Object) -> ClusterJob | None:
    """The job in a record, or None if the ConfigMap only has a record's label."""
    try:
        job = ClusterJob(json.loads(record["data"][RECORD_KEY]), gone=True)
        return job if record["metadata"]["name"] == f"{job.run_id}-{RECORD}" else None
    except (LookupError, TypeError, ValueError):
        return None


def _is_runs_own(claim: Object) -> bool:
    """Whether the operator made the claim. One from a pod template may have the labels too."""
    labels = claim["metadata"]["labels"]
    return bool(claim["metadata"]["name"] == f"{labels[JOB_LABEL]}-{labels[UID_LABEL][:8]}")
