"""The cluster, by way of kubectl, so that kubeconfig, credentials and `apply` mean the same."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rljob.api.base import ADMITTED
from rljob.api.manifest import GROUP, NAME, VERSION
from rljob.api.spec import Spec
from rljob.api.status import Status
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError

Object = dict[str, Any]

CLAIMS = "persistentvolumeclaims"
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
"""Patterns in kubectl's errors, by the reason that they mean. The first match counts."""
TRANSIENT = (Reason.CLUSTER_UNREACHABLE, Reason.CLUSTER_ERROR)
IMMUTABLE = re.compile(r"(\S+) is immutable")
NOISE = re.compile(r"^[EWI]\d{4} .*|^Warning: .*", re.MULTILINE)
PREFIX = re.compile(r"(?:^| )(?:error|Error from server(?: \(\w+\))?): |error when \w+ \"STDIN\": ")


class ImmutableChange(JobError):
    """The API server refused to change fields that are immutable."""


def explain(output: str) -> ClassifiedError:
    """Classify kubectl's error output, and cut it to one line."""
    matches = (reason for reason, said in CAUSES.items() if re.search(said, output))
    reason = next(matches, Reason.CLUSTER_ERROR)
    text = re.sub(r"error when applying patch:.*?error when patching", "", output, flags=re.DOTALL)
    text = PREFIX.sub(" ", " ".join(NOISE.sub("", text).split())).strip()
    if reason == Reason.CLUSTER_UNREACHABLE:
        text = f"the cluster does not answer: {text}"
    if reason in TRANSIENT:
        return TransientError(reason, text)
    kind = ImmutableChange if IMMUTABLE.search(text) else JobError
    return kind(reason, NO_CRD if reason == Reason.NOT_INSTALLED else text)


@dataclass(frozen=True)
class ClusterJob:
    """An RLJob as the cluster has it. It may be of another release."""

    body: Object
    gone: bool = False
    """Whether it has been deleted, and this is only its record."""

    @property
    def metadata(self) -> Object:
        return dict(self.body["metadata"])

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def run_id(self) -> str:
        """The name of its run's folder, and of the claim that the operator makes for it."""
        return f"{self.name}-{self.metadata['uid'][:8]}"

    @property
    def is_at_rest(self) -> bool:
        """Whether it has ended, or is suspended and has saved."""
        status = self.status
        is_current = status.observed_generation == self.metadata["generation"]
        return status.finished or (status.phase == "Suspended" and is_current)

    @cached_property
    def spec(self) -> Spec:
        """As much of its spec as this release knows."""
        return Spec.model_validate(self.body["spec"], extra="ignore", context=ADMITTED)

    @cached_property
    def status(self) -> Status:
        try:
            return Status.model_validate(self.body.get("status", {}))
        except ValueError:
            message = "the job's status is of a newer operator: upgrade the rljob command"
            raise JobError(Reason.UNKNOWN_STATUS, message) from None

    @property
    def reference(self) -> Object:
        """An owner reference to the job."""
        kind = {key: self.body[key] for key in ("apiVersion", "kind")}
        return kind | {key: self.metadata[key] for key in ("name", "uid")}

    def selector(self, role: str) -> str:
        return f"{GROUP}/uid={self.metadata['uid']},{GROUP}/role={role}"


@dataclass(frozen=True)
class Cluster:
    """A cluster and namespace, as the user's flags choose them. Nothing is read until needed."""

    chosen_namespace: str | None = None
    context: str | None = None
    kubeconfig: Path | None = None

    @cached_property
    def namespace(self) -> str:
        """The namespace to use. Fails with no server, where kubectl would try localhost:8080."""
        invalid = partial(JobError, Reason.INVALID_KUBECONFIG)
        if self.kubeconfig and not self.kubeconfig.is_file():
            raise invalid(f"--kubeconfig: there is no file {self.kubeconfig}")
        done = _run([*self._kubectl, "config", "view", "--minify", "--output=json"])
        if done.returncode == 0:
            config = json.loads(done.stdout)
            if not config.get("clusters") or not config["clusters"][0]["cluster"].get("server"):
                raise invalid("the kubeconfig's context names no server")
            usual = config["contexts"][0]["context"].get("namespace") or "default"
        elif "current-context must exist" not in done.stderr:
            raise invalid(f"kubeconfig: {explain(done.stderr)}")
        elif os.environ.get("KUBERNETES_SERVICE_HOST") and (ACCOUNT / "token").exists():
            usual = (ACCOUNT / "namespace").read_text().strip()
        else:
            raise invalid("no kubeconfig names a cluster: set KUBECONFIG, or give --context")
        return self.chosen_namespace or usual

    @property
    def flags(self) -> list[str]:
        """The flags with which another command reaches the same place."""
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

    def enter(self, pod: str, container: str) -> list[str]:
        """The command that runs its further arguments in a container."""
        return self.command("exec", "--stdin", pod, f"--container={container}", "--")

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

    def delete(
        self, plural: str, seen: Object, *, unchanged: bool = False, dry_run: bool = False
    ) -> None:
        """Delete that very object, if it still exists. `unchanged` spares a later version."""
        metadata = seen["metadata"]
        same = {key: metadata[key] for key in ("uid", "resourceVersion")[: 1 + unchanged]}
        options = {"kind": "DeleteOptions", "apiVersion": "v1", "preconditions": same}
        options |= {"propagationPolicy": "Background", "dryRun": ["All"] if dry_run else []}
        try:
            self.call("delete", "--raw", self.path(plural, metadata["name"]), "-f-", body=options)
        except JobError as error:
            if error.reason != Reason.NOT_FOUND:
                raise

    def select(self, plural: str, labels: str = "") -> list[Object]:
        """List the objects with these labels, oldest first."""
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
        if claims := self.select(CLAIMS, f"{GROUP}/job={name}"):
            claim = claims[-1]["metadata"]["name"]
            message += f". An earlier one left its results at pvc://{claim}/{claim}"
        raise JobError(Reason.INVALID_JOB, message)

    def refresh(self, job: ClusterJob) -> ClusterJob:
        """Read the job again. Fails if it is gone, even if another has its name."""
        body = self.get("rljobs", job.name)
        if not body or body["metadata"]["uid"] != job.metadata["uid"]:
            raise JobError(Reason.DELETED, f"the RLJob {job.name} has been deleted")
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
        message = f"the cluster gave no answer in {CALL_SECONDS} s"
        raise TransientError(Reason.CLUSTER_UNREACHABLE, message) from None
