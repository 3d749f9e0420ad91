"""The process that talks to one tracker. Whatever it raises counts as an outage."""

import importlib
import os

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
    def __init__(self, name: str, run: TrackedRun) -> None:
        os.environ.update(NO_TELEMETRY)  # the libraries read these when they are imported
        module = importlib.import_module(f"rljob.telemetry.trackers.{name}")
        self._tracker: Tracker = getattr(module, f"{TITLES[name]}Tracker")(run)
        self._had = {series: self._tracker.newest(series) for series in SERIES}
        self._points = PointReader(run)

    def file(self) -> TrackerFile | None:
        return self._tracker.copy

    def send(self) -> bool:
        """Send some of the points that the tracker lacks. Say whether any were read."""
        found = self._points.more()
        for series, points in found.items():
            if new := [point for point in points if point.time > self._had[series]]:
                self._tracker.log(series, new)
        return bool(found)

    def check(self) -> None:
        self._tracker.check()

    def close(self, ending: FinalState) -> None:
        self._tracker.close(ending)
