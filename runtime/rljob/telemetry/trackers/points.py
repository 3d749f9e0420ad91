"""The run's history as points, read from its files as they grow."""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rljob.telemetry.trackers.base import MetricPoint, Series, TrackedRun, leaves

STEPS_AT_ONCE = 200


class PointReader:
    def __init__(self, run: TrackedRun) -> None:
        self._metrics, self._evaluations = Tail(run.metrics), Tail(run.evaluations)
        self._times = {0: run.started}
        self._results: deque[list[dict[str, Any]]] = deque()

    def more(self) -> dict[Series, list[MetricPoint]]:
        """The next points. A series that has none is left out."""
        steps = []
        for line in self._metrics.lines(STEPS_AT_ONCE):
            step = line.pop("step")
            self._times[step] = line.pop("time", step)
            steps.append(MetricPoint(step, self._times[step], _numbers(line)))
        self._results.extend(self._evaluations.lines(STEPS_AT_ONCE))
        evaluated = []
        while self._results and (step := self._results[0][0]["step"]) in self._times:
            sets = {
                result["name"]: {key: result[key] for key in ("reward", "passAtK", "unscored")}
                for result in self._results.popleft()
            }
            evaluated.append(MetricPoint(step, self._times[step], _numbers({"evaluation": sets})))
        found: dict[Series, list[MetricPoint]] = {"training": steps, "evaluation": evaluated}
        return {series: points for series, points in found.items() if points}


class Tail:
    """Reads the JSON lines of a growing file, each once."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def lines(self, most: int) -> Iterator[Any]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for _, line in zip(range(most), file, strict=False):
                if line.endswith(b"\n"):  # else it is still being written
                    self._offset += len(line)
                    yield json.loads(line)


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    return {_name(*path): value for path, value in leaves(record) if isinstance(value, int | float)}


def _name(group: str, *rest: str) -> str:
    """A metric's name that all trackers take, whatever the user's code has called it."""
    inner = re.sub(r"[^\w-]+", ".", ".".join(rest)).strip(".")[:200]
    return f"{group}/{inner or '_'}" if rest else group
