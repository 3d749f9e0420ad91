"""Measures how far samples are slowed by sharing the replicas, which is what more replicas mend."""

from dataclasses import dataclass
from statistics import fmean, median_low
from typing import NamedTuple

from rljob.api.wire import InferenceLoad
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.floor import SlowdownFloor

LEAST_STEPS, LEAST_SECONDS = 8, 30
"""There are no figures until both have passed."""
STARVED_STEPS = 3
KEPT_STEPS = 15


@dataclass
class BatchTimes:
    """How long one batch was in inference, and how long it then waited for the learner."""

    inference: float = 0
    """The seconds of its slowest group."""
    alone: float = 0
    """The same, if each group had had a replica to itself."""
    completed: float = 0
    """The time at which its last group was scored."""
    slack: float = 0
    """The seconds from then until the learner took it up."""

    def add(self, seconds: float, crowding: float, now: float) -> None:
        """Take in a scored group. `crowding` is the share of its `seconds` that others caused."""
        self.inference = max(self.inference, seconds)
        self.alone = max(self.alone, seconds * (1 - crowding))
        self.completed = now

    def take_up(self, now: float, *, complete: bool) -> None:
        self.slack = max(0, now - self.completed) if complete else 0


class _Step(NamedTuple):
    seconds: float
    waits: Waits
    times: BatchTimes


class LoadMeter:
    """Sums up the newest steps that were sampled wholly by the replicas that there are now."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._shape = (0, 0)
        self._unsettled = 0
        self._load: InferenceLoad | None = None
        self._floor, self._clock = SlowdownFloor(), 0.0

    def load(self, replicas: int) -> InferenceLoad | None:
        """The figures, if there are any for this many replicas."""
        return self._load if self._load and self._load.replicas == replicas else None

    def add(
        self, seconds: float, waits: Waits, times: BatchTimes, replicas: int, batches: int
    ) -> None:
        """Take in a step. `batches` is how many the staleness bound keeps in flight."""
        self._clock += seconds
        if (replicas, batches) != self._shape:  # the batches in flight began before the change
            self._shape, self._unsettled, self._load = (replicas, batches), batches + 1, None
            self._steps.clear()
        if self._unsettled or not replicas:
            self._unsettled = max(0, self._unsettled - 1)
            return
        self._steps.append(_Step(seconds, waits, times))
        if len(self._steps) % batches:  # batches that start together may end together
            return
        # A few steps are too noisy, unless they show a learner that mostly waits.
        starved = sum(2 * step.waits.inference - step.seconds for step in self._steps) > 0
        if _is_enough(self._steps, STARVED_STEPS if starved else LEAST_STEPS):
            load = _summary(self._steps, replicas, batches)
            self._load = self._floor.corrected(load, self._clock)
        while _is_enough(newer := self._steps[batches:], KEPT_STEPS):
            self._steps = newer


def _is_enough(steps: list[_Step], count: int) -> bool:
    return len(steps) >= count and sum(step.seconds for step in steps) >= LEAST_SECONDS


def _summary(steps: list[_Step], replicas: int, batches: int) -> InferenceLoad:
    seconds, waits, times = zip(*steps, strict=True)
    slacks = [one.slack for one in times]
    rounds = [slacks[start : start + batches] for start in range(0, len(slacks), batches)]
    return InferenceLoad(
        replicas=replicas,
        step_seconds=fmean(seconds),
        wait_seconds=fmean(one.inference for one in waits),
        other_wait_seconds=fmean(one.rewards + one.agents + one.storage for one in waits),
        inference_seconds=fmean(one.inference for one in times),
        alone_seconds=fmean(one.alone for one in times),
        slack_seconds=median_low(map(min, rounds)),
    )
