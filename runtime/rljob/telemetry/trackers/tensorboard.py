"""Writes a run for TensorBoard. Each file has the whole history, without steps given up."""

import os
import time

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from rljob.store.layout import TENSORBOARD
from rljob.telemetry.trackers.points import MetricPoint
from rljob.telemetry.trackers.worker import TrackedRun, Tracker, TrackerFile


class TensorBoardTracker(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        super().__init__(run, {})
        self._file = run.scratch / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        # Not a SummaryWriter, whose thread may be halfway through a record when the file is copied.
        self._writer = RecordWriter(str(self._file))
        self._write([Event(wall_time=run.started, file_version="brain.Event:2")])

    def file(self) -> TrackerFile:
        return TrackerFile(self._file, f"{TENSORBOARD}/{self._file.name}")

    def log(self, points: list[MetricPoint], mark: str) -> None:
        self._write([_event(point) for point in points])

    def _write(self, events: list[Event]) -> None:
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()


def _event(point: MetricPoint) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))
