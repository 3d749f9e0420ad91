"""What a tracker's process serves."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from rljob.api.errors import JobError
from rljob.telemetry.trackers.base import (
    SERIES,
    TITLES,
    FinalState,
    TrackedRun,
    Tracker,
    TrackerFile,
)
from rljob.telemetry.trackers.points import PointReader

NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


class TrackerWorker:
    def open(self, name: str, run: TrackedRun) -> TrackerFile | None:
        os.environ.update(NO_TELEMETRY)  # the libraries read these when they are imported
        with _briefly():
            module = importlib.import_module(f"rljob.telemetry.trackers.{name}")
            tracker: Tracker = getattr(module, f"{TITLES[name]}Tracker")(run)
            self._had = {series: tracker.newest(series) for series in SERIES}
        self._tracker, self._history = tracker, PointReader(run)
        return tracker.copy

    def send(self) -> bool:
        """Send some of the points that the tracker lacks. Say whether any were read."""
        found = self._history.more()
        for series, points in found.items():
            if new := [point for point in points if point.time > self._had[series]]:
                with _briefly():
                    self._tracker.log(series, new)
        return bool(found)

    def check(self) -> None:
        with _briefly():
            self._tracker.check()

    def close(self, ending: FinalState) -> None:
        with _briefly():
            self._tracker.close(ending)


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise JobError("TrackerFailed", f"{type(error).__name__}: {error}") from None
