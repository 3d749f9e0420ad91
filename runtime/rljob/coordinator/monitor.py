"""Turns what the run has done into its report."""

import time
from collections import Counter, defaultdict, deque
from typing import Any

from rljob.api.status import (
    CheckpointStatus,
    EvaluationStatus,
    InferenceStatus,
    OutputStatus,
    PodStatus,
    PolicyStatus,
    Progress,
    RouterReplayStatus,
    Throughput,
)
from rljob.api.wire import Notice, Report
from rljob.coordinator.context import Context
from rljob.coordinator.grading import Outcome
from rljob.replicas.pool import ReplicaPool
from rljob.telemetry.trackers.base import FinalState

WINDOW = 5


class Monitor:
    def __init__(self, context: Context, pool: ReplicaPool, location: str) -> None:
        self._context, self._pool, self._location = context, pool, location
        self.lines: deque[dict[str, Any]] = deque(maxlen=WINDOW)
        """The metrics of the last few steps."""
        self.starting: str | None = "opening the run's storage"
        """What start-up is busy with, until training begins."""
        self.checkpoint: int | None = None
        self.best: int | None = None
        self.evaluation: list[EvaluationStatus] = []
        self.totals: defaultdict[str, float] = defaultdict(float)
        """Each numeric column of the metrics, summed over this attempt's steps."""
        self.skipped: Counter[str] = Counter()
        self.samples: Counter[Outcome] = Counter()
        """Counted as they are graded: while rewards are down, no step ends."""
        self.trackers: dict[str, bool] = {}
        """Whether each works."""
        self.stepped_at: float | None = None
        """The Unix time of the last step, or of when training could first go on."""

    def observe(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        self.stepped_at = line["time"]
        self.skipped.update(line["skippedPrompts"])
        for column, value in line.items():
            if isinstance(value, int | float):
                self.totals[column] += value

    def report(self) -> Report:
        if self.stepped_at is None and self._pool.ready and not self.starting:
            self.stepped_at = time.time()
        notice = next(iter(self._context.holdups.values()), None)
        if self.starting:
            notice = notice or Notice(reason="Starting", message=self.starting)
        else:
            notice = self._pool.holdup() or notice
        return Report(
            attempt=self._context.attempt,
            generation=self._context.settings.generation,
            applying=self._context.refused or self._pool.applying(),
            state="Running" if self.stepped_at else "Starting",
            progress=self._progress(),
            notice=notice,
            warnings=list(self._context.warnings.values()),
        )

    def final_report(self, state: FinalState, notice: Notice | None = None) -> Report:
        report = self.report().model_copy(update={"state": state, "notice": notice})
        report.applying = None
        report.progress.inference = InferenceStatus()
        return report

    def _progress(self) -> Progress:
        steps = self._context.spec.training.steps
        last = self.lines[-1] if self.lines else {"step": 0}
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
            inference=InferenceStatus(pods=self._pods()),
            router_replay=RouterReplayStatus(
                active="routingAgreement" in last,
                agreement=_short(last.get("routingAgreement")),
                unrecorded=_short(last.get("routingUnrecorded")),
            ),
            evaluation=self.evaluation or None,
            output=OutputStatus(location=self._location),
        )
        if self.checkpoint is not None:
            progress.checkpoint = CheckpointStatus(step=self.checkpoint, best_step=self.best)
        if seconds := sum(line["stepSeconds"] for line in self.lines):
            pace = seconds / len(self.lines)
            progress.throughput = Throughput(
                tokens_per_second=round(sum(line["tokens"] for line in self.lines) / seconds),
                step_seconds=float(f"{pace:.3g}"),
                seconds_remaining=round(max(0, steps - last["step"]) * pace),
                bottleneck=last.get("bottleneck"),
            )
        return progress

    def _pods(self) -> list[PodStatus]:
        return [
            PodStatus(
                name=name,
                version=adapter.version if (adapter := self._pool.newest(replica)) else None,
                verified=replica.state.verified,
            )
            for name, replica in sorted(self._pool.replicas.items())
        ]


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")
