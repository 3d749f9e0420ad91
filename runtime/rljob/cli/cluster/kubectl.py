"""The cluster, by way of kubectl, so that kubeconfig, credentials and `apply` mean the same."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rljob.api.manifest import GROUP, NAME, VERSION
from rljob.api.status import Status
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError

Object = dict[str, Any]

CALL_SECONDS = 60
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
NO_CRD = "this cluster does not know RLJobs: install the rljob chart, or choose another --context"
CAUSES = {
    Reason.NOT_INSTALLED: r"no matches for kind \"RLJob\"|could not find the requested resource",
    Reason.UNAUTHORIZED: r"must be logged in|provide credentials|getting credentials",
    Reason.FORBIDDEN: r"\(Forbidden\)|is forbidden",
    Reason.NOT_FOUND: r"\(NotFound\)",
    Reason.INVALID_MANIFEST: (
        r"\(Invalid\)|\(BadRequest\)|is invalid|denied the request|no matches for"
    ),
    Reason.CLUSTER_ERROR: r"Error from server",  # such as of a node that it cannot reach
    Reason.CLUSTER_UNREACHABLE: r"Unable to connect|connection to the server|dial tcp",
}
"""What kubectl says, by our reason. The first that matches counts."""
NOISE = re.compile(r"^[EWI]\d{4} .*|^Warning: .*", re.MULTILINE)
PREFIX = re.compile(r"(?:^| )(?:error|Error from server(?: \(\w+\))?): |error when \w+ \"STDIN\": ")


def explain(output: str) -> ClassifiedError:
    """kubectl's complaint, as one line."""
    reason = next(
        (r for r, said in CAUSES.items() if re.search(said, output)), Reason.CLUSTER_ERROR
    )
    text = re.sub(r"error when applying patch:.*?error when patching", "", output, flags=re.DOTALL)
    text = PREFIX.sub(" ", " ".join(NOISE.sub("", text).split())).strip()
    if reason == Reason.CLUSTER_UNREACHABLE:
        text = f"the cluster does not answer: {text}"
    kind = (
        TransientError if reason in (Reason.CLUSTER_UNREACHABLE, Reason.CLUSTER_ERROR) else JobError
    )
    return kind(reason, NO_CRD if reason == Reason.NOT_INSTALLED else text)


@dataclass(frozen=True)
class ClusterJob:
    """An RLJob as the cluster has it. It may be of another release, so its spec stays raw."""

    body: Object

    @property
    def metadata(self) -> Object:
        return dict(self.body["metadata"])

    @cached_property
    def status(self) -> Status:
        try:
            return Status.model_validate(self.body.get("status", {}))
        except ValueError:
            message = "the job's status is of a newer operator: upgrade the rljob command"
            raise JobError(Reason.UNKNOWN_STATUS, message) from None

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def reference(self) -> Object:
        """For what should go when the job does."""
        kind = {key: self.body[key] for key in ("apiVersion", "kind")}
        return kind | {key: self.metadata[key] for key in ("name", "uid")}

    def selector(self, role: str) -> str:
        return f"{GROUP}/uid={self.metadata['uid']},{GROUP}/role={role}"


@dataclass(frozen=True)
class Cluster:
    """The flags that the user gave. Nothing is read until it is needed."""

    chosen_namespace: str | None = None
    context: str | None = None
    kubeconfig: Path | None = None

    @cached_property
    def namespace(self) -> str:
        """Also makes sure of a server: left with none, kubectl would try localhost:8080."""
        if self.kubeconfig and not self.kubeconfig.is_file():
            raise JobError(
                Reason.INVALID_KUBECONFIG, f"--kubeconfig: there is no file {self.kubeconfig}"
            )
        done = _run([*self._kubectl, "config", "view", "--minify", "--output=json"])
        if done.returncode == 0:
            config = json.loads(done.stdout)
            if not config.get("clusters") or not config["clusters"][0]["cluster"].get("server"):
                raise JobError(
                    Reason.INVALID_KUBECONFIG, "the kubeconfig's context names no server"
                )
            usual = config["contexts"][0]["context"].get("namespace") or "default"
        elif "current-context must exist" not in done.stderr:
            raise JobError(Reason.INVALID_KUBECONFIG, f"kubeconfig: {explain(done.stderr)}")
        elif os.environ.get("KUBERNETES_SERVICE_HOST") and (ACCOUNT / "token").exists():
            usual = (ACCOUNT / "namespace").read_text().strip()
        else:
            message = "no kubeconfig names a cluster: set KUBECONFIG, or give --context"
            raise JobError(Reason.INVALID_KUBECONFIG, message)
        return self.chosen_namespace or usual

    @property
    def flags(self) -> list[str]:
        """What a further command of the user's needs, to reach the same place."""
        given = {
            "kubeconfig": self.kubeconfig,
            "context": self.context,
            "namespace": self.chosen_namespace,
        }
        return [f"--{flag}={value}" for flag, value in given.items() if value]

    @cached_property
    def _kubectl(self) -> list[str]:
        if not (program := shutil.which("kubectl")):
            raise JobError(Reason.NO_KUBECTL, "commands that reach a cluster need kubectl on PATH")
        return [program, *self.flags]

    def command(self, *arguments: str) -> list[str]:
        return [*self._kubectl, f"--namespace={self.namespace}", *arguments]

    def call(self, *arguments: str, body: Object | None = None) -> Object:
        done = _run(self.command(*arguments), json.dumps(body) if body else "")
        if done.returncode:
            raise explain(done.stderr)
        try:
            return dict(json.loads(done.stdout))
        except ValueError:  # such as a proxy's login page
            message = f"the answer is not that of a Kubernetes API: {done.stdout[:80]}"
            raise TransientError(Reason.CLUSTER_ERROR, message) from None

    def path(self, plural: str, name: str = "") -> str:
        root = {"rljobs": f"/apis/{GROUP}/{VERSION}", "jobs": "/apis/batch/v1"}
        base = root.get(plural, "/api/v1")
        return f"{base}/namespaces/{self.namespace}/{plural}/{name}".rstrip("/")

    def get(self, plural: str, name: str) -> Object | None:
        try:
            return self.call("get", "--raw", self.path(plural, name))
        except JobError as error:
            if error.reason != Reason.NOT_FOUND:
                raise
            return None

    def select(self, plural: str, labels: str = "") -> list[Object]:
        """Oldest first."""
        items = self.call("get", "--raw", f"{self.path(plural)}?labelSelector={labels}")["items"]
        return sorted(items, key=lambda item: item["metadata"]["creationTimestamp"])

    def job(self, name: str) -> ClusterJob:
        name = job_name(name)
        if not re.fullmatch(NAME, name):
            raise JobError(Reason.INVALID_JOB, f"{name!r} cannot be the name of an RLJob")
        if body := self.get("rljobs", name):
            return ClusterJob(body)
        message = f"there is no RLJob {name} in the namespace {self.namespace}"
        if others := [job["metadata"]["name"] for job in self.select("rljobs")]:
            message += f", which has {', '.join(others[-8:])}"
        if claims := self.select("persistentvolumeclaims", f"{GROUP}/job={name}"):
            claim = claims[-1]["metadata"]["name"]
            message += f". An earlier one left its results at pvc://{claim}/{claim}"
        raise JobError(Reason.INVALID_JOB, message)

    def again(self, job: ClusterJob) -> ClusterJob:
        """The same job as it is now. Its name may have gone to another."""
        body = self.get("rljobs", job.metadata["name"])
        if not body or body["metadata"]["uid"] != job.metadata["uid"]:
            raise JobError(Reason.DELETED, f"the RLJob {job.metadata['name']} has been deleted")
        return ClusterJob(body)

    def newest(self, plural: str, job: ClusterJob, role: str) -> Object | None:
        return next(reversed(self.select(plural, job.selector(role))), None)


def job_name(text: str) -> str:
    return re.sub(rf"^rljobs?(\.{GROUP})?/", "", text)


def _run(command: list[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, errors="replace", timeout=CALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise TransientError(
            Reason.CLUSTER_UNREACHABLE, f"the cluster gave no answer in {CALL_SECONDS} s"
        ) from None
