"""The run's history as points, read from its files as they grow."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

STEPS_AT_ONCE = 200
EVALUATED = (
    *("reward", "standardError", "rewards", "passAtK", "teacherKL"),
    *("completionLength", "maxCompletionLength", "truncated"),
    *("unscored", "prompts", "passPrompts", "totalPrompts"),
)
WARM_START = "warmStart"
"""The series of the supervised steps, and the group of its metrics. It counts its own steps."""


@dataclass(frozen=True)
class MetricPoint:
    step: int
    time: float
    """When the step was taken. One that is repeated after a resume is later than all before it."""
    values: dict[str, float]


class PointReader:
    def __init__(self, warm_start: Path, metrics: Path, evaluations: Path, started: float) -> None:
        self._warm_start, self._metrics, self._evaluations = warm_start, metrics, evaluations
        self._offsets = {warm_start: 0, metrics: 0, evaluations: 0}
        self._times = {0: started}
        self._results: deque[list[dict[str, Any]]] = deque()

    def more(self) -> dict[str, list[MetricPoint]]:
        """The next points of each series. One that has none is left out."""
        supervised, steps, evaluated = [], [], []
        for line in self._new_lines(self._warm_start):
            # Step 0 is the policy after the warm start, so a longer one makes its evaluation new.
            step, self._times[0] = line.pop("step"), line.pop("time")
            supervised.append(MetricPoint(step, self._times[0], _numbers({WARM_START: line})))
        if supervised:  # all else comes after the last of them
            return {WARM_START: supervised}
        for line in self._new_lines(self._metrics):
            step = line.pop("step")
            self._times[step] = line.pop("time", step)
            steps.append(MetricPoint(step, self._times[step], _numbers(line)))
        self._results.extend(self._new_lines(self._evaluations))
        while self._results and (step := self._results[0][0]["step"]) in self._times:
            sets = {
                result["name"]: {key: result.get(key) for key in EVALUATED}
                for result in self._results.popleft()
            }
            evaluated.append(MetricPoint(step, self._times[step], _numbers({"evaluation": sets})))
        found = {"training": steps, "evaluation": evaluated}
        return {series: points for series, points in found.items() if points}

    def _new_lines(self, path: Path) -> Iterator[Any]:
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            for line in islice(file, STEPS_AT_ONCE):
                if line.endswith(b"\n"):  # else it is still being written
                    self._offsets[path] += len(line)
                    yield json.loads(line)


def leaves(tree: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is not a mapping, with the keys that lead to it."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from (((key, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (key,), value


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    return {_name(*path): value for path, value in leaves(record) if isinstance(value, int | float)}


def _name(group: str, *rest: str) -> str:
    """A metric's name that all trackers take, whatever the user's code has called it."""
    inner = re.sub(r"[^\w-]+", ".", ".".join(rest)).strip(".")[:200]
    return f"{group}/{inner or '_'}" if rest else group
