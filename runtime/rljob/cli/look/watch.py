"""`rljob watch`: follows a run until it ends."""

import time

from rljob.api.status import Status
from rljob.cli.look.wait import follow
from rljob.cli.screen import open_screen
from rljob.cli.sources import RunSource
from rljob.core.errors import ClassifiedError, Reason
from rljob.store.mirror import Mirror
from rljob.view.run import FILES, History, Run

START_SECONDS = 60
RETRY_SECONDS = 20
QUIET_FAILURES = 3
"""Failures in a row that are not shown, as every restart of the trainer causes some."""
AT_REST = ("Succeeded", "Failed", "Suspended")


def watch(source: RunSource) -> None:
    files = WatchedFiles(source)
    with open_screen() as screen:
        for status, outage in follow(source):
            if outage:
                screen.show(files.run(status, f"Trying again: {outage}"))
                continue
            if screen.live:
                screen.show(files.run(status))  # the files may take a while
            files.update(status)
            screen.show(files.run(status))


class WatchedFiles:
    """The run's files, as far as they can be read. The status is worth showing without them."""

    def __init__(self, source: RunSource) -> None:
        self._mirror, self._trouble = Mirror(FILES), ""
        self._source, self._failures = source, 0
        self._next_try, self._history = 0.0, History()
        self._rested: object = None

    def run(self, status: Status, message: str = "") -> Run:
        message = message or ". ".join(filter(None, [status.message, self._trouble]))
        shown = status.model_copy(update={"message": message})
        return Run.load(self._source.name, self._mirror.files, shown, self._history)

    def update(self, status: Status) -> None:
        """Read what is new. Only a run at rest gets a reader pod, which could delay a trainer."""
        at_rest = status.phase in AT_REST and not self._source.in_use
        rested, self._rested = self._rested, at_rest and (status.phase, status.attempt)
        if rested == self._rested if at_rest else time.monotonic() < self._next_try:
            return
        if at_rest:
            self._source.close()  # a connection to the trainer has died with it
        try:
            with self._source.reading(START_SECONDS if at_rest else 0) as folder:
                self._mirror.update(folder)
            self._trouble, self._failures = "", 0
        except ClassifiedError as error:
            self._failures = 0 if error.reason == Reason.NO_RESULTS else self._failures + 1
            if self._failures > (0 if at_rest else QUIET_FAILURES):
                self._trouble = f"The steps cannot be shown: {error.message}"
                self._next_try = time.monotonic() + RETRY_SECONDS
        if at_rest:
            self._source.close()
