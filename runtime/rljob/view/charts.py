"""The curves of a run, and their axes. The terminal and the page each draw them their own way."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Any

from rljob.api.agent import AGENT_COUNTS, Outcome
from rljob.api.status import EvaluationStatus
from rljob.core.text import plain
from rljob.view.run import Run

Point = tuple[float, float]
Lines = list[dict[str, Any]]
"""The metrics of some steps."""


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]
    """The step and value of each, in order. Never empty."""
    sparse: bool = False
    """Whether it is measured only now and then, so that each point deserves a mark."""

    def thinned(self, most: int) -> list[Point]:
        """At most `most` points, each the mean of some neighbours."""
        size = math.ceil(len(self.points) / most)
        runs = (self.points[start : start + size] for start in range(0, len(self.points), size))
        return [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]


@dataclass(frozen=True)
class Axis:
    """An axis with ticks at round numbers."""

    ticks: list[float]

    @classmethod
    def over(cls, values: list[float], least_gap: float = 0) -> "Axis":
        low, high = min(0, *values), max(0, *values)
        rough = (high / 5 - low / 5) or 0.2
        power = 10 ** math.floor(math.log10(rough))
        gap = max(least_gap, next(n * power for n in (1, 2, 5, 10) if n * power >= 0.999 * rough))
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        return cls([index * gap for index in range(first, max(last, first + 1) + 1)])

    @classmethod
    def of_steps(cls, last: float) -> "Axis":
        """An axis that ends with the last step, and has no tick that crowds it."""
        ticks = cls.over([last], least_gap=1).ticks
        return cls([0, *(tick for tick in ticks[1:] if tick < 0.85 * last), max(last, 1)])

    def share(self, value: float) -> float:
        """A value's position, from 0 at the first tick to 1 at the last."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]

    def __bool__(self) -> bool:
        return bool(self.curves)

    def layout(self, most: int) -> tuple[Axis, Axis, list[list[Point]]]:
        """The two axes, and at most `most` points of each curve as shares of them."""
        lines = [curve.thinned(most) for curve in self.curves]
        across = Axis.of_steps(max(curve.points[-1][0] for curve in self.curves))
        up = Axis.over([y for line in lines for _, y in line])
        return across, up, [[(across.share(x), up.share(y)) for x, y in line] for line in lines]


def overview(run: Run) -> list[Chart]:
    """The charts that say most about the run as it is now, the most telling first."""
    charts = [
        _measure(run, "Reward", "reward", attrgetter("reward")),
        _measure(run, "Teacher KL", "teacherKL", attrgetter("teacher_kl")),
        _by_dataset(run, "Reward by dataset", "reward"),
        _by_dataset(run, "Teacher KL by dataset", "teacherKL"),
    ]
    loss = Chart("Warm start loss", _columns(run.warm_start, loss="loss"))
    if run.steps:
        charts += [Chart("Tokens a second", _columns(run.steps, generated="tokensPerSecond")), loss]
    else:
        speed = _columns(run.warm_start, trained="tokensPerSecond")
        charts = [loss, *charts, Chart("Warm start tokens a second", speed)]
    return [chart for chart in charts if chart]


def _measure(
    run: Run, title: str, column: str, figure: Callable[[EvaluationStatus], float | None]
) -> Chart:
    """A column of the metrics, beside the same figure on each held-out set."""
    held_out, counts = defaultdict(list), defaultdict(list)
    for result in run.evaluations if run.total_steps != 0 else ():  # else one result is all
        if (value := figure(result)) is not None:
            held_out[plain(result.name)].append((float(result.step), value))
            # The count is of the prompts that the reward rests on.
            counts[plain(result.name)].append(result.prompts if column == "reward" else None)
    evaluated = [
        Curve(name + _prompts(counts[name]), points, sparse=True)
        for name, points in held_out.items()
    ]
    return Chart(title, [*_columns(run.steps, training=column), *evaluated])


def _prompts(counts: list[int | None]) -> str:
    """How many prompts a curve's points rest on, for its name."""
    if not (known := [count for count in counts if count is not None]):
        return ""
    low, high = min(known), max(known)
    return f" (n={low})" if low == high else f" (n={low}-{high})"


def _by_dataset(run: Run, title: str, column: str) -> Chart:
    mix = _mix(run).items()
    return Chart(title, [one for name, lines in mix for one in _columns(lines, **{name: column})])


def _mix(run: Run) -> dict[str, Lines]:
    """Each dataset's own metrics, in the steps that it had a part in."""
    datasets = defaultdict(list)
    for line in run.steps:
        for name, own in line.get("datasets", {}).items():
            datasets[plain(name)].append({"step": line["step"], **own})
    return dict(sorted(datasets.items()))


def _reward_parts(lines: Lines) -> dict[str, list[Point]]:
    parts = defaultdict(list)
    for line in lines:
        for name, value in line.get("rewards", {}).items():
            parts[plain(name)].append((line["step"], value))
    return parts


def _each_reward(title: str, parts: dict[str, list[Point]]) -> Chart:
    return Chart(title, [Curve(*part) for part in parts.items() if len(parts) > 1])


def _without_agent(parts: dict[str, list[Point]]) -> dict[str, list[Point]]:
    counts = {f"agent/{name}" for name in (*AGENT_COUNTS, *Outcome)}
    return {name: points for name, points in parts.items() if name not in counts}


def everything(run: Run) -> list[Chart]:
    """All the charts that have something to show."""
    steps, parts = run.steps, _reward_parts(run.steps)

    def of_agent(*names: str) -> list[Curve]:
        taken = {name: parts.pop(f"agent/{name}", []) for name in names if "agent" in run.spec}
        return [Curve(*one) for one in taken.items() if any(value for _, value in one[1])]

    counts, outcomes = of_agent(*AGENT_COUNTS), of_agent(*Outcome)
    times = {
        "step": "stepSeconds",
        "waiting for inference": "inferenceWaitSeconds",
        "waiting for rewards": "rewardWaitSeconds",
        **({"waiting for the agent": "agentWaitSeconds"} if "agent" in run.spec else {}),
        "sync": "syncSeconds",
    }
    charts = [
        *overview(run),
        _each_reward("Each reward", parts),
        *(
            _each_reward(f"Each reward on {name}", _without_agent(_reward_parts(lines)))
            for name, lines in _mix(run).items()
        ),
        Chart("Share of episodes by outcome", outcomes),
        Chart("In an episode", counts),
        Chart("Seconds", _columns(steps, **times)),
        Chart("Completion length", _columns(steps, tokens="completionLength")),
        Chart("Share cut off at the token limit", _columns(steps, samples="truncated")),
        Chart("Groups with a signal", _columns(steps, groups="groupsWithSignal")),
        Chart("Gradient norm", _columns(steps, norm="gradNorm")),
        Chart("Entropy", _columns(steps, nats="entropy")),
        Chart("Mismatch KL", _columns(steps, KL="mismatchKL")),
        Chart("KL from the base model", _columns(steps, KL="kl")),
        Chart("Staleness", _columns(steps, mean="staleness", largest="maxStaleness")),
        Chart("Routing agreement", _columns(steps, share="routingAgreement")),
        Chart("Warm start gradient norm", _columns(run.warm_start, norm="gradNorm")),
    ]
    return [chart for chart in charts if chart]


def _columns(lines: Lines, /, **columns: str) -> list[Curve]:
    """A curve for each column of the metrics that has values, by the name that it is given."""
    return [
        Curve(name, points)
        for name, key in columns.items()
        if (points := [(row["step"], row[key]) for row in lines if row.get(key) is not None])
    ]
