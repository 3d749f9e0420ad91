"""A run's figures over its steps, and whether one has changed by more than its noise."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHORTEST, LONGEST = 5, 50
"""A window has a tenth of the steps so far, within these bounds."""
HORIZON = 1000
"""The steps that tell a series' noise and its usual values."""
SIGMAS = 4
"""A change counts from this many standard errors. Two would be met by chance in every long run."""


@dataclass(frozen=True)
class Window:
    """The mean of a figure over some steps."""

    mean: float
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.mean:.3g} in steps {self.first}-{self.last}"


class Series:
    """One figure, in the steps that measured it."""

    def __init__(self) -> None:
        self._steps, self._values = array("q"), array("d")

    def __len__(self) -> int:
        return len(self._values)

    def add(self, step: int, value: float) -> None:
        self._steps.append(step)
        self._values.append(value)

    def tail(self, count: int = HORIZON) -> NDArray[np.float64]:
        return np.array(self._values[-count:])

    def step(self, index: int) -> int:
        return self._steps[index]

    @property
    def width(self) -> int:
        return min(max(len(self) // 10, SHORTEST), LONGEST)

    @property
    def has_window(self) -> bool:
        return len(self) >= self.width

    @property
    def has_trend(self) -> bool:
        """Whether it has two windows to compare."""
        return len(self) >= 2 * self.width

    @property
    def start(self) -> Window:
        return self._ending(0)

    @property
    def recent(self) -> Window:
        return self._ending(len(self))

    @property
    def previous(self) -> Window:
        """The window before the recent one."""
        return self._ending(len(self) - self.width)

    def at(self, step: int) -> Window:
        """The window that ends with this step, or else the first."""
        return self._ending(bisect_right(self._steps, step))

    def best(self, sign: float = 1) -> Window:
        """The highest window before the recent one, or with a negative sign the lowest."""
        width = self.width
        sums = np.cumsum(np.append(0, self.tail(len(self))[:-width])) * sign
        return self._ending(int((sums[width:] - sums[:-width]).argmax()) + width)

    @property
    def margin(self) -> float:
        """By how much two windows can differ by chance. Steps in a row show the noise."""
        return SIGMAS * math.sqrt(np.square(np.diff(self.tail())).mean() / self.width)

    def _ending(self, end: int) -> Window:
        begin = max(0, end - self.width)
        values = self._values[begin : begin + self.width]
        last = self._steps[begin + len(values) - 1]
        return Window(sum(values) / len(values), self._steps[begin], last)


class Curves:
    """The columns of `metrics.jsonl` that the rules look at."""

    def __init__(self, rewards: Iterable[str]) -> None:
        self.reward, self.entropy, self.truncated = Series(), Series(), Series()
        self.longest, self.mismatch, self.sampler = Series(), Series(), Series()
        self.gradient = Series()
        """It leaves out the steps with nothing to learn from."""
        self.rewards = {name: Series() for name in rewards}
        self._worst, self._best = Series(), Series()

    def add(self, line: Mapping[str, Any]) -> None:
        parts = line.get("rewards", {})
        for series, value in (
            (self.reward, line.get("reward")),
            (self.entropy, line.get("sampledEntropy")),
            (self.truncated, line.get("truncated")),
            (self.longest, line.get("maxCompletionLength")),
            (self.mismatch, line.get("mismatchKL")),
            (self.sampler, line.get("samplerKL")),
            (self.gradient, (line.get("groupsWithSignal") and line.get("gradNorm")) or None),
            (self._worst, line.get("minReward")),
            (self._best, line.get("maxReward")),
            *((own, parts.get(name)) for name, own in self.rewards.items()),
        ):
            if value is not None:
                series.add(line["step"], value)

    @property
    def highest(self) -> float:
        """A reward that samples reach in a tenth of the steps, so that no outlier sets it."""
        return float(np.quantile(self._best.tail(), 0.9, method="lower")) if self._best else 0

    @property
    def span(self) -> float:
        """The usual range of the samples' rewards, which gives them a scale."""
        if not self._worst:
            return 0
        return self.highest - float(np.quantile(self._worst.tail(), 0.1, method="higher"))
