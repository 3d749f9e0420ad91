"""Where a run is: behind an RLJob, on a claim, in a folder here, or at a URL."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from rljob.api.status import Status
from rljob.cli.cluster import reader_pod
from rljob.cli.cluster.kubectl import Cluster, ClusterJob, job_name
from rljob.cli.cluster.pod_folder import PodFolder, ReadInterrupted
from rljob.core.errors import JobError, Reason, TransientError
from rljob.store.layout import LOCK, ORIGIN, STATUS
from rljob.store.reader import FolderReader, open_folder

MARKS = {ORIGIN, STATUS, LOCK}
"""A folder with any of these is a run's."""
START_SECONDS = 300


class RunSource:
    """A run that this computer can read by itself."""

    poll_seconds = 1
    in_use: bool | None = None
    """Whether `rljob run` held the folder at the last look, or None if it is not a local run's."""

    def __init__(self, name: str, location: str) -> None:
        self.name, self.location = name, location
        self._open = contextlib.ExitStack()
        self._folder: FolderReader | None = None

    def status(self) -> Status:
        """As it is now."""
        self.in_use = self._held()  # first: a run writes its last status before it lets go
        with self.reading() as folder:
            if (text := folder.read(STATUS)) is None and not MARKS & {*folder.stamps("")}:
                raise JobError(Reason.INVALID_RUN, f"{self.location} is not the folder of a run")
        try:
            status = Status.model_validate_json(text or "{}")
        except ValidationError:
            raise JobError(Reason.INVALID_RUN, f"{self.location}/{STATUS} is damaged") from None
        if self.in_use is False and status.phase not in ("Succeeded", "Failed"):
            message = "Nothing trains here now. `rljob run` resumes from the last checkpoint"
            return status.model_copy(update={"phase": "Suspended", "message": message})
        return status

    def has_ended(self, status: Status) -> bool:
        """A folder in use may still have an earlier status, and a cluster resumes by itself."""
        return status.phase in ("Succeeded", "Failed") if self.in_use is None else not self.in_use

    @contextlib.contextmanager
    def reading(self, start_seconds: float = START_SECONDS) -> Iterator[FolderReader]:
        """The connection is kept for the next time. With no seconds, no pod is started for it."""
        try:
            self._folder = self._folder or self._connect(start_seconds)
            yield self._folder
        except BaseException as problem:
            self.close()
            if isinstance(problem, OSError):
                raise TransientError(
                    Reason.STORAGE_FAILING, f"cannot read {self.location}: {problem}"
                ) from None
            raise

    def close(self) -> None:
        self._folder = None
        self._open.close()

    def _connect(self, start_seconds: float) -> FolderReader:
        try:
            return open_folder(self.location)
        except (ImportError, ValueError) as problem:
            message = f"cannot open {self.location}: {problem}. For s3://, install rljob[s3]"
            raise JobError(Reason.INVALID_RUN, message) from None

    def _held(self) -> bool | None:
        try:
            with Path(self.location, LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as problem:
            return isinstance(problem, BlockingIOError) or None
        return False


class OnClaim(RunSource):
    """A run whose RLJob may be long gone."""

    job: ClusterJob | None = None

    def __init__(self, name: str, location: str, cluster: Cluster, image: str | None) -> None:
        super().__init__(name, location)
        self._cluster, self._image = cluster, image

    def _connect(self, start_seconds: float) -> FolderReader:
        pod = reader_pod.reader_pod(
            self._cluster, self.location, self.job, self._image, start_seconds
        )
        return self._enter(self._open.enter_context(pod), reader_pod.CONTAINER)

    def _enter(self, pod: str, container: str) -> FolderReader:
        command = self._cluster.command("exec", "--stdin", pod, f"--container={container}", "--")
        remote = PodFolder(command, reader_pod.path_in_pod(self.location))
        return self._open.enter_context(contextlib.closing(remote))


class OfJob(OnClaim):
    """Its trainer has the storage at hand, and the credentials for it."""

    job: ClusterJob
    poll_seconds = 2

    def __init__(self, job: ClusterJob, cluster: Cluster, image: str | None) -> None:
        super().__init__(job.metadata["name"], "", cluster, image)
        self.job = job

    def status(self) -> Status:
        self.job = self._cluster.again(self.job)
        return self.job.status

    def has_ended(self, status: Status) -> bool:
        return self.job.finished

    def _connect(self, start_seconds: float) -> FolderReader:
        status = self.job.status
        if not status.output or not status.attempt:
            raise JobError(
                Reason.NO_RESULTS, f"{self.name} has not started, so nothing is written yet"
            )
        self.location = status.output.location
        leader = self._cluster.newest("pods", self.job, "trainer")
        states = leader["status"].get("containerStatuses", ()) if leader else ()
        if leader and any(c["name"] == "trainer" and "running" in c["state"] for c in states):
            try:
                return self._enter(leader["metadata"]["name"], "trainer")
            except ReadInterrupted:  # it may have ended just now
                if not start_seconds:
                    raise
        if not start_seconds:
            raise JobError(Reason.NO_RESULTS, "no trainer runs")
        return super()._connect(start_seconds)


@contextlib.contextmanager
def open_source(text: str, cluster: Cluster, image: str | None = None) -> Iterator[RunSource]:
    """A bare name is a job's, unless a run's folder here has it and no flag names a cluster."""
    name, path = text.rstrip("/").rpartition("/")[2], Path(text)
    if reader_pod.claim_of(text):
        source: RunSource = OnClaim(name, text.rstrip("/"), cluster, image)
    elif "://" in text:
        source = RunSource(name, text.rstrip("/"))
    elif path.is_file() and path.suffix:
        message = f"{text} is a file. Give the job's metadata.name, or a run's folder"
        raise JobError(Reason.INVALID_RUN, message)
    elif job_name(text) != text or not (
        "/" in text
        or text in (".", "..")
        or (not cluster.flags and any((path / mark).exists() for mark in MARKS))
    ):
        source = OfJob(cluster.job(text), cluster, image)
    else:
        source = RunSource(path.resolve().name, str(path.absolute()))
    with contextlib.closing(source):
        yield source
