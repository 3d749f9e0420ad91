"""Writes a run for TensorBoard. Each file has the whole history, without steps given up."""

import html
import os
import time

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboardX.proto.tensor_pb2 import TensorProto

from rljob.store.layout import TENSORBOARD
from rljob.telemetry.trackers.points import MetricPoint
from rljob.telemetry.trackers.tables import Cell, CompletionTable
from rljob.telemetry.trackers.worker import TABLE_NAME, TrackedRun, Tracker, TrackerFile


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

    def log_table(self, table: CompletionTable, mark: str) -> None:
        """Write a matrix of texts, which is drawn as a table. In `pre`, none is Markdown."""
        rows: list[list[Cell]] = [[*table.columns], *table.rows]
        cells = ("" if cell is None else html.escape(str(cell)) for row in rows for cell in row)
        matrix = TensorProto(
            dtype="DT_STRING",
            string_val=[f"<pre>{cell}</pre>".encode() for cell in cells],
            tensor_shape={"dim": [{"size": len(rows)}, {"size": len(table.columns)}]},
        )
        as_text = SummaryMetadata(plugin_data={"plugin_name": "text"})
        summary = Summary(value=[Summary.Value(tag=TABLE_NAME, metadata=as_text, tensor=matrix)])
        self._write([Event(wall_time=table.time, step=table.step, summary=summary)])

    def _write(self, events: list[Event]) -> None:
        for event in events:
            self._writer.write(event.SerializeToString())
        self._writer.flush()


def _event(point: MetricPoint) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
    return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))
