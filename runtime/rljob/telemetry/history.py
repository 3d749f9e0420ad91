"""The run so far, in memory: what the status and Prometheus are made from."""

import math
from collections import Counter, defaultdict, deque
from statistics import fmean
from typing import Any

from rljob.api.status import (
    PolicyStatus,
    Progress,
    RouterReplayStatus,
    TeacherStatus,
    Throughput,
    WarmStartStatus,
)

WINDOW = 5
KEPT = 64
"""Enough steps for the pace at the greatest staleness."""


class StepHistory:
    """The last few steps' metrics, and totals over this attempt. Only the recorder writes to it."""

    def __init__(self) -> None:
        self.lines: deque[dict[str, Any]] = deque(maxlen=KEPT)
        self.totals: defaultdict[str, float] = defaultdict(float)
        """The sum of each numeric column."""
        self.skipped: Counter[str] = Counter()
        self.stepped_at: float | None = None
        """The Unix time of the last step, or of when training could go on. It is None while the
        first replica is awaited."""
        self.has_begun = False
        self.sampler_kl: float | None = None
        """The newest, as not every step measures it."""
        self.checkpoint: int | None = None
        """The step of the newest checkpoint."""
        self.supervised: deque[dict[str, Any]] = deque(maxlen=WINDOW)
        """The last few lines of the warm start."""

    @property
    def last(self) -> dict[str, Any]:
        return self.lines[-1] if self.lines else {"step": 0}

    def add(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        self.stepped_at = line["time"]
        self.sampler_kl = line.get("samplerKL", self.sampler_kl)
        self.skipped.update(line["skippedPrompts"])
        for column, value in line.items():
            if isinstance(value, int | float):
                self.totals[column] += value

    def add_supervised(self, line: dict[str, Any]) -> None:
        self.supervised.append(line)
        self.stepped_at = line["time"]

    def warm_start(self, steps: int) -> WarmStartStatus:
        """How far the warm start is. `steps` is how many are wanted."""
        if not self.supervised:
            return WarmStartStatus(steps=steps)
        last, pace = self.supervised[-1], fmean(line["stepSeconds"] for line in self.supervised)
        return WarmStartStatus(
            step=last["step"],
            steps=steps,
            loss=_short(last.get("loss")),
            seconds_remaining=round(max(0, steps - last["step"]) * pace),
        )

    def progress(self, steps: int, max_staleness: int) -> Progress:
        """The part of the status that the steps tell. `steps` is how many are wanted."""
        last = self.last
        synced = [line["syncSeconds"] for line in self.lines if "syncSeconds" in line]
        progress = Progress(
            step=last["step"],
            progress=f"{last['step']}/{steps}",
            reward=_short(last.get("reward")),
            policy=PolicyStatus(
                version=last["step"],
                sync_seconds=_short(synced[-1] if synced else None),
                staleness=_short(last.get("staleness")),
                mismatch_kl=_short(last.get("mismatchKL")),
            ),
            router_replay=RouterReplayStatus(
                active="routingAgreement" in last,
                agreement=_short(last.get("routingAgreement")),
                unrecorded=_short(last.get("routingUnrecorded")),
            ),
        )
        if "teacherKL" in last:
            progress.teacher = TeacherStatus(kl=_short(last["teacherKL"]))
        steady = self._steady(steps, max_staleness)
        if seconds := sum(line["stepSeconds"] for line in steady):
            pace = seconds / len(steady)
            progress.throughput = Throughput(
                tokens_per_second=round(sum(line["tokens"] for line in steady) / seconds),
                step_seconds=float(f"{pace:.3g}"),
                seconds_remaining=round(max(0, steps - last["step"]) * pace),
                bottleneck=last.get("bottleneck"),
            )
        return progress

    def _steady(self, steps: int, max_staleness: int) -> list[dict[str, Any]]:
        """The last few steps that tell the pace.

        Batches that are generated at once may end together, so they count in whole rounds. A run's
        last steps do not count: they are quick only because nothing new is begun for later ones.
        """
        at_once = max_staleness + 1
        lines = [line for line in self.lines if line["step"] <= steps - max_staleness]
        return (lines or list(self.lines))[-at_once * math.ceil(WINDOW / at_once) :]


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")
