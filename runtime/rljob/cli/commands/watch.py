"""`rljob watch`, `samples` and `report`: the commands that look at a run."""

import time
from pathlib import Path

from rich.console import Console

from rljob.api.status import Status
from rljob.cli.commands.wait import conclude
from rljob.cli.screen import open_screen
from rljob.cli.selection import REPORT
from rljob.cli.sources import RunSource
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError
from rljob.core.retry import retrying
from rljob.store.layout import SAMPLES
from rljob.store.mirror import Mirror
from rljob.view import terminal
from rljob.view.run import FILES, Run

START_SECONDS = 60
RETRY_SECONDS = 20
BREAKS = 3
"""So many failures in a row go unsaid, as every restart of the trainer causes some."""
AT_REST = ("Succeeded", "Failed", "Suspended")


def watch(source: RunSource) -> None:
    history, status, outage = WatchedFiles(source), source.status(), ""
    with open_screen() as screen:

        def show() -> None:
            message = outage or ". ".join(filter(None, [status.message, history.trouble]))
            shown = status.model_copy(update={"message": message})
            screen.show(Run.load(source.name, history.mirror.files, shown))

        while True:
            if screen.is_live:
                show()  # the files may take a while
            if not outage:
                history.update(status)
            show()
            if source.has_ended(status):
                break
            time.sleep(source.poll_seconds)
            try:
                status, outage = source.status(), ""
            except TransientError as error:
                outage = f"Trying again: {error.message}"
    conclude(source.name, status)


class WatchedFiles:
    """The run's files, as far as they can be had. The status is worth showing without them."""

    def __init__(self, source: RunSource) -> None:
        self.mirror, self.trouble = Mirror(FILES), ""
        self._source, self._failures = source, 0
        self._next_try = 0.0
        self._rested: object = None

    def update(self, status: Status) -> None:
        """Only a run at rest gets a reader pod, whose hold on the volume could delay a trainer."""
        at_rest = status.phase in AT_REST and not self._source.in_use
        rested, self._rested = self._rested, at_rest and (status.phase, status.attempt)
        if rested == self._rested if at_rest else time.monotonic() < self._next_try:
            return
        if at_rest:
            self._source.close()  # a connection to the trainer has died with it
        try:
            with self._source.reading(START_SECONDS if at_rest else 0) as folder:
                self.mirror.update(folder)
            self.trouble, self._failures = "", 0
        except ClassifiedError as error:
            self._failures = 0 if error.reason == Reason.NO_RESULTS else self._failures + 1
            if self._failures > (0 if at_rest else BREAKS):
                self.trouble = f"The steps cannot be shown: {error.message}"
                self._next_try = time.monotonic() + RETRY_SECONDS
        if at_rest:
            self._source.close()


def samples(source: RunSource, count: int) -> None:
    Console(highlight=False).print(terminal.samples(_load(source, SAMPLES), count))


def report(source: RunSource, output: Path | None) -> None:
    from rljob.view.report import page

    output = output or Path(f"{source.name}.html")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if REPORT not in file.read(4096):
                raise JobError(
                    Reason.INVALID_OUTPUT, f"{output} exists, and is not an earlier report"
                )
    text = page(_load(source, *FILES))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    except OSError as problem:
        raise JobError(
            Reason.INVALID_OUTPUT, f"cannot write {output}: {problem.strerror}"
        ) from None
    print(f"Wrote {output}")


def _load(source: RunSource, *patterns: str) -> Run:
    @retrying(tries=2)  # the trainer may have ended just now
    def read() -> Status:
        status = source.status()
        with source.reading() as folder:
            mirror.update(folder)
        return status

    mirror = Mirror(patterns)
    status = read()
    return Run.load(source.name, mirror.files, status)
