"""`rljob run`: the same manifest and the same processes, with no cluster."""

import asyncio
import contextlib
import fcntl
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rljob.api.manifest import load
from rljob.api.status import Status
from rljob.api.wire import Report
from rljob.cli.screen import Screen, open_screen
from rljob.core.concurrency import stop_on_signals
from rljob.core.errors import JobError, Reason
from rljob.local.runner import Runner
from rljob.store.layout import ADAPTER, EVALUATION_FILES, LOCK, METRICS, ORIGIN
from rljob.store.mirror import Mirror
from rljob.store.reader import FolderReader
from rljob.view.run import Run
from rljob.view.text import plain

log = logging.getLogger(__name__)
SOCKET_ROOM = 60
"""A Unix socket's path has at most 107 bytes, and ours lie in the temporary folder."""


def run(manifest: Path, output: Path) -> None:
    job, output = load(manifest), output.absolute()
    short = None if len(tempfile.gettempdir()) < SOCKET_ROOM else "/tmp"

    async def train(scratch: Path) -> Report | None:
        runner = Runner(job.spec, manifest.absolute().parent, output, scratch)
        with _hold(output):
            print(f"Training {job.metadata.name} in {output}")
            chat = f"{runner.replicas[0].chat_url} (model `policy`, key {runner.chat_token})"
            print(f"OpenAI API while it runs: {chat}", flush=True)
            with open_screen() as screen:
                logging.basicConfig(handlers=[_warnings()])  # now, to print above a live view
                view = RunView(job.metadata.name, output, screen)
                try:
                    report = await runner.run(stop_on_signals(), view.show)
                except JobError:
                    view.fail()
                    raise
                if report and report.state == "Stopped":
                    view.draw()
                return report

    with tempfile.TemporaryDirectory(prefix="rljob-", dir=short) as scratch:
        report = asyncio.run(train(Path(scratch)))
    if not report or report.state != "Succeeded":
        raise JobError(Reason.STOPPED, "stopped; the same command resumes from the last checkpoint")
    print(f"The adapter is in {output / ADAPTER}")


@contextlib.contextmanager
def _hold(output: Path) -> Iterator[None]:
    """Take the folder for this run alone, and never one that holds something else."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in output.iterdir()} - {"lost+found"}
        if names and not names & {LOCK, ORIGIN}:
            raise JobError(Reason.INVALID_OUTPUT, f"--output: {output} is not empty, and not a run")
        lock = (output / LOCK).open("w")
    except OSError as problem:
        raise JobError(Reason.INVALID_OUTPUT, f"--output: {problem}") from None
    with lock:
        for _ in range(10):  # `rljob watch` takes it for an instant, to see whether it is free
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise JobError(Reason.INVALID_OUTPUT, f"--output: another run is using {output}")
        yield


def _warnings() -> logging.Handler:
    class PlainFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return plain(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter("warning: %(message)s"))
    return handler


class RunView:
    """Shows the trainer's reports, with the history from the run's folder."""

    def __init__(self, name: str, output: Path, screen: Screen) -> None:
        self._name, self._folder, self._screen = name, FolderReader(str(output)), screen
        self._mirror, self._status = Mirror([METRICS, EVALUATION_FILES]), Status()
        self._warned: set[str] = set()
        if earlier := self._load():
            screen.pass_over(earlier)

    def show(self, report: Report) -> None:
        for warning in report.warnings:
            if warning.message not in self._warned:
                self._warned.add(warning.message)
                log.warning("%s", warning.message)
        if report.state == "Failed":  # the runner restarts it, or else says why not
            return
        self._status = report.to_status()
        if report.state != "Stopped":  # a failed replica stops it too, so the caller decides
            self.draw()

    def fail(self) -> None:
        self._status = self._status.model_copy(update={"phase": "Failed", "message": ""})
        self.draw()

    def draw(self) -> None:
        if run := self._load():
            self._screen.show(run)

    def _load(self) -> Run | None:
        """A damaged history must not stop the trainer, which restores it from a checkpoint."""
        with contextlib.suppress(JobError, OSError):
            self._mirror.update(self._folder)
            return Run.load(self._name, self._mirror.files, self._status)
        return None
