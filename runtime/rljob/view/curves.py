"""Curves, and the columns of the metrics that they are made from."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple


class Column:
    """A field of the metrics, in the steps that have it. If it holds objects, `[]` goes deeper.

    It remembers what it was asked, so a view that follows a run pays only for the new steps.
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[Any] = []
        self._parts: dict[str, tuple[Column, int]] = {}
        self._names: dict[str, None] = {}
        self._named = 0

    def __getitem__(self, name: str) -> "Column":
        part, seen = self._parts.get(name) or (Column(), 0)
        steps, values = self.steps[seen:], [row.get(name) for row in self.values[seen:]]
        if None in values:
            steps = [step for step, value in zip(steps, values, strict=True) if value is not None]
            values = [value for value in values if value is not None]
        part.steps += steps
        part.values += values
        self._parts[name] = part, len(self.steps)
        return part

    def names(self) -> list[str]:
        """The fields of its objects, in the order in which they first appeared."""
        self._names |= dict.fromkeys(chain.from_iterable(self.values[self._named :]))
        self._named = len(self.values)
        return list(self._names)


class ColumnCache:
    """Keeps the columns of a list of lines for as long as that list only grows."""

    def __init__(self) -> None:
        self._lines = Column()

    def of(self, lines: list[dict[str, Any]]) -> Column:
        if lines is not self._lines.values:
            self._lines = Column()
            self._lines.values = lines
        self._lines.steps += [line["step"] for line in lines[len(self._lines.steps) :]]
        return self._lines


class Bucket(NamedTuple):
    """A curve's neighbouring points, as one."""

    steps: list[int]
    values: list[float]

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self.values)


@dataclass(frozen=True)
class Curve:
    name: str
    steps: list[int]
    """In order."""
    values: list[float]
    held_out: bool = False
    """Whether it comes from evaluations, so that each point deserves a mark."""
    errors: list[float | None] = field(default_factory=list)
    """Each value's standard error, if any is known."""
    basis: str = ""
    """What its points rest on, such as `n=64`."""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.basis})" if self.basis else self.name

    def until(self, step: int) -> "Curve":
        end = bisect_right(self.steps, step)
        return replace(self, steps=self.steps[:end], values=self.values[:end])

    def buckets(self, width: int) -> Iterator[Bucket]:
        """Its points in steps 1 to `width`, then in the next `width` steps, and so on."""
        start = 0
        while start < len(self.steps):
            last = math.ceil(self.steps[start] / width) * width
            end = bisect_right(self.steps, last, start + 1)
            yield Bucket(self.steps[start:end], self.values[start:end])
            start = end


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    """Each has at least one point."""
    supervised: bool = False
    """Whether its steps are those of the warm start."""

    def __bool__(self) -> bool:
        return bool(self.curves)
