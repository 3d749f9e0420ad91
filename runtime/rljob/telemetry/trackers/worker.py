"""What runs in a tracker's own process. Whatever it raises counts as an outage."""

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from rljob.api.training import Trackers
from rljob.telemetry.trackers.points import MetricPoint, PointReader
from rljob.telemetry.trackers.tables import CompletionTable

FinalState = Literal["Stopped", "Succeeded", "Failed"]
LIBRARIES = {"wandb": "wandb", "mlflow": "mlflow", "tensorboard": "tensorboardX"}
"""Each tracker's library, by its field in `output.trackers`, which also names our module."""
CLASSES = {"wandb": "WandbTracker", "mlflow": "MLflowTracker", "tensorboard": "TensorBoardTracker"}
TABLE_NAME = "completions"
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@dataclass(frozen=True)
class TrackedRun:
    """A run as trackers see it: one id in all attempts, a redacted spec, and its growing files."""

    id: str
    name: str
    started: float
    settings: Trackers
    spec: dict[str, Any]
    warm_start: Path
    metrics: Path
    evaluations: Path
    tables: Path
    scratch: Path


@dataclass(frozen=True)
class TrackerFile:
    """A growing file that belongs in the run's storage, as the only one in its top folder."""

    file: Path
    name: str


class Tracker:
    """A run that is open in one tracker. After any error but a table's it is not used again."""

    def __init__(self, run: TrackedRun, marks: Mapping[str, Any]) -> None:
        """Start after `marks`: the time of the last point that it has, as `rljob.SERIES`."""
        self._points = PointReader(run.warm_start, run.metrics, run.evaluations, run.started)
        self._marks, self._tables, self._tables_read = marks, run.tables, 0

    def send(self) -> bool:
        """Send some of the points that the tracker lacks. Say whether any were read."""
        found = self._points.more()
        for series, points in found.items():
            newest = float(self._marks.get(mark := f"rljob.{series}", 0))
            if new := [point for point in points if point.time > newest]:
                self.log(new, mark)
        return bool(found)

    def log(self, points: list[MetricPoint], mark: str) -> None:
        """Send the points, and then keep the last one's time under `mark`."""
        raise NotImplementedError

    def send_table(self) -> bool:
        """Send the next table of completions that the tracker lacks. Say whether there was one."""
        newest = float(self._marks.get(mark := f"rljob.{TABLE_NAME}", 0))
        with self._tables.open("rb") as file:
            file.seek(self._tables_read)
            if not (line := file.readline()).endswith(b"\n"):  # it may still be being written
                return False
        if (table := msgspec.json.decode(line, type=CompletionTable)).time > newest:
            self.log_table(table, mark)
        self._tables_read += len(line)
        return True

    def log_table(self, table: CompletionTable, mark: str) -> None:
        """Send the table, and then keep its time under `mark`."""
        raise NotImplementedError

    def file(self) -> TrackerFile | None:
        """The file that it writes, if it has no server."""

    def check(self) -> None:
        """Raise if the service is down, where `log` would not."""

    def close(self, ending: FinalState) -> None:
        """End the run, and return once all points have arrived."""


def open_tracker(name: str, run: TrackedRun) -> Tracker:
    os.environ.update(NO_TELEMETRY)  # the libraries read these when they are imported
    if name == "tensorboard":  # its library would spend seconds and much memory on importing torch
        sys.modules["torch"] = None  # type: ignore[assignment]
    module = importlib.import_module(f"rljob.telemetry.trackers.{name}")
    tracker: Tracker = getattr(module, CLASSES[name])(run)
    return tracker
