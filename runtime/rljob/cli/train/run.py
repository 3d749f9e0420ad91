"""`rljob run`: the same manifest and the same processes, with no cluster."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rljob.api.status import Status
from rljob.api.wire import Report
from rljob.cli.overrides import load_job
from rljob.cli.screen import Screen, open_screen
from rljob.core.concurrency import stop_on_signals
from rljob.core.errors import JobError, Reason
from rljob.core.text import plain
from rljob.local.job import LocalJob
from rljob.local.runner import Runner
from rljob.store.layout import EVALUATION, EVALUATION_FILES, METRICS, SPEC, WARM_START, result
from rljob.store.mirror import Mirror
from rljob.store.reader import FolderReader
from rljob.view.run import History, Run

log = logging.getLogger(__name__)


def run(manifest: Path, output: Path, overrides: Sequence[str] = ()) -> None:
    job, project = load_job(manifest, overrides), manifest.absolute().parent
    train(job.metadata.name, LocalJob(job.spec, project, output.absolute(), project))


def train(name: str, job: LocalJob) -> None:
    """Train, and show the progress."""
    spec, output = job.spec, job.output

    async def show(runner: Runner) -> Report | None:
        print(f"Training {name} in {output}", flush=True)
        if runner.replicas:
            chat = f"{runner.replicas[0].chat_url} (model `policy`, key {runner.chat_token})"
            when = "after the warm start" if spec.warm_start else "while it runs"
            print(f"OpenAI API {when}: {chat}", flush=True)
        with open_screen(warns=False) as screen:
            # Only now, so that warnings are printed above a live view.
            logging.basicConfig(format="%(message)s", handlers=[WarningHandler()])
            view = RunView(name, output, screen)
            try:
                report = await runner.run(stop_on_signals(), view.show)
            except JobError:
                view.fail()
                raise
            if report and report.state == "Stopped":
                view.draw()
            return report

    report = job.run(show)
    if not report or report.state != "Succeeded":
        raise JobError(Reason.STOPPED, "stopped; the same command resumes from the last checkpoint")
    kind = EVALUATION if spec.standalone else result(full_weights=spec.training.full_weights)[0]
    print(f"The {kind} is in {output / kind}")


class WarningHandler(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        return plain(f"warning: {super().format(record)}")


class RunView:
    """Shows the trainer's reports, with the history from the run's folder."""

    def __init__(self, name: str, output: Path, screen: Screen) -> None:
        self._name, self._folder, self._screen = name, FolderReader(str(output)), screen
        self._mirror = Mirror([SPEC, METRICS, WARM_START, EVALUATION_FILES])
        self._status, self._history = Status(), History()
        self._warned: set[str] = set()
        if earlier := self._load():
            screen.log.new_lines(earlier)  # which are not printed again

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
        """Read the run, or None if it is damaged: the trainer restores it from a checkpoint."""
        with contextlib.suppress(JobError, OSError):
            self._mirror.update(self._folder)
            return Run.load(self._name, self._mirror.files, self._status, self._history)
        return None
