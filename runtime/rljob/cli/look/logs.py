"""`rljob logs`: one container's log, with no escape sequences, across restarts."""

import contextlib
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rljob.api.manifest import GROUP
from rljob.cli.cluster.kubectl import Cluster, ClusterJob, Object, explain
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError
from rljob.core.text import plain

CONTAINERS = {
    "trainer": "trainer",
    "worker": "trainer",
    "inference": "vllm",
    "teacher": "vllm",
    "sandbox": "sandbox",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\S+) (.*)", re.DOTALL)
NOT_YET = (Reason.NO_LOGS, Reason.NOT_FOUND)
RETRY_SECONDS = 2
SILENCE_SECONDS = 15


@dataclass
class PodLog:
    cluster: Cluster
    role: str
    index: int
    container: str | None
    follow: bool
    previous: bool
    tail: int
    _pod: str = ""
    _printed_until: str = ""

    def show(self, name: str) -> None:
        job = self.cluster.job(name)
        if not self.follow or self.previous:
            self._print(job)
            return
        said = ""
        while True:
            try:
                job = self.cluster.refresh(job)
                self._print(job)
                if job.status.finished:  # it had, before we read: so no line is missing
                    return
            except ClassifiedError as error:
                if error.reason == Reason.NO_LOGS and job.status.finished and self._pod:
                    return
                passing = isinstance(error, TransientError) or error.reason in NOT_YET
                may_mend = passing and not job.status.finished
                if not may_mend and error.reason != Reason.CLUSTER_UNREACHABLE:
                    raise
                if error.message != said:
                    print(plain(f"waiting: {(said := error.message)}"), file=sys.stderr)
            time.sleep(RETRY_SECONDS)

    def _find(self, job: ClusterJob) -> Object:
        pods = self.cluster.select("pods", job.selector(self.role))
        if pod := _by_index(self.role, pods).get(self.index):
            return pod
        which = f"{self.role} pod {self.index or ''}".strip()
        state = f"{job.status.phase}: {job.status.message}".removesuffix(": ")
        raise JobError(Reason.NO_LOGS, f"{job.name} has no {which}. Its phase is {state}")

    def _print(self, job: ClusterJob) -> None:
        pod, container = self._find(job), self.container or CONTAINERS[self.role]
        name, uid, spec = pod["metadata"]["name"], pod["metadata"]["uid"], pod["spec"]
        names = [each["name"] for each in spec["containers"] + spec.get("initContainers", [])]
        if container not in names:
            message = f"the pod {name} has no container {container}, but {', '.join(names)}"
            raise JobError(Reason.INVALID_CONTAINER, message)
        if "nodeName" not in spec:
            raise JobError(Reason.NO_LOGS, f"the pod {name} has no node yet")
        flags = [f"--container={container}", "--timestamps"]
        flags += ["--previous"] if self.previous else ["--follow"] if self.follow else []
        if not self._pod:
            flags.append(f"--tail={self.tail}")
        elif self._pod != uid:
            self._printed_until = ""
        elif self._printed_until:
            flags.append(f"--since-time={self._printed_until}")
        self._stream(self.cluster.command("logs", name, *flags), job, uid)

    def _stream(self, command: list[str], job: ClusterJob, pod: str) -> None:
        """Print the lines that no earlier connection has brought, going by their times."""
        seen = self._printed_until
        for line in _lines(command, wanted=lambda: self._find(job)["metadata"]["uid"] == pod):
            if stamped := STAMP.fullmatch(line):
                stamp, line = stamped.groups()
                if stamp <= seen:
                    continue
                self._pod, self._printed_until = pod, max(stamp, self._printed_until)
            shown = COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2]  # a bar's last state
            print(plain(shown), flush=True)
        self._pod = pod


def _lines(command: list[str], wanted: Callable[[], bool]) -> Iterator[str]:
    """Yield a command's lines. Silence ends it unless `wanted`, as a lost node's log hangs."""
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, bufsize=0)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert process.stdout
        rest = b""
        while True:
            if not select.select([process.stdout], [], [], SILENCE_SECONDS)[0]:
                if not wanted():
                    return
            elif data := process.stdout.read(1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
            else:
                break
        if process.wait():
            errors.seek(0)
            error = explain(errors.read())
            raise JobError(Reason.NO_LOGS, error.message) if error.reason.blames_input else error
        if rest:
            yield rest.decode(errors="replace")


def _by_index(role: str, pods: list[Object]) -> dict[int, Object]:
    """The newest pod of each index. Sandboxes have none, so the live ones are numbered by age."""
    if role == "sandbox":
        live = (pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running"))
        return dict(enumerate(pod for pod in live if "deletionTimestamp" not in pod["metadata"]))
    return {_index(pod): pod for pod in pods}


def _index(pod: Object) -> int:
    metadata = pod["metadata"]
    if metadata["labels"].get(f"{GROUP}/role") in ("inference", "teacher"):
        return int(metadata["name"].rpartition("-")[2])
    return int(metadata.get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))
