"""The curves of a run, and their axes. The terminal and the page each draw them their own way."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from rljob.api.agent import AGENT_COUNTS, Outcome
from rljob.core.text import plain
from rljob.view.run import Run

Point = tuple[float, float]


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


def reward(run: Run) -> Chart:
    held_out, counts = defaultdict(list), defaultdict(list)
    for result in run.evaluations:
        if result.reward is not None:
            held_out[plain(result.name)].append((float(result.step), result.reward))
            counts[plain(result.name)].append(result.prompts)
    evaluated = [
        Curve(name + _prompts(counts[name]), points, sparse=True)
        for name, points in held_out.items()
    ]
    return Chart("Reward", [*_columns(run, training="reward"), *evaluated])


def _prompts(counts: list[int | None]) -> str:
    """How many prompts a curve's points rest on, for its name."""
    if not (known := [count for count in counts if count is not None]):
        return ""
    low, high = min(known), max(known)
    return f" (n={low})" if low == high else f" (n={low}-{high})"


def throughput(run: Run) -> Chart:
    return Chart("Tokens a second", _columns(run, generated="tokensPerSecond"))


def everything(run: Run) -> list[Chart]:
    """All the charts that have something to show."""
    parts = defaultdict(list)
    for line in run.steps:
        for name, value in line.get("rewards", {}).items():
            parts[plain(name)].append((line["step"], value))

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
        reward(run),
        Chart("Each reward", [Curve(*part) for part in parts.items() if len(parts) > 1]),
        Chart("Share of episodes by outcome", outcomes),
        Chart("In an episode", counts),
        throughput(run),
        Chart("Seconds", _columns(run, **times)),
        Chart("Completion length", _columns(run, tokens="completionLength")),
        Chart("Share cut off at the token limit", _columns(run, samples="truncated")),
        Chart("Groups with a signal", _columns(run, groups="groupsWithSignal")),
        Chart("Gradient norm", _columns(run, norm="gradNorm")),
        Chart("Mismatch KL", _columns(run, KL="mismatchKL")),
        Chart("KL from the base model", _columns(run, KL="kl")),
        Chart("Staleness", _columns(run, mean="staleness", largest="maxStaleness")),
        Chart("Routing agreement", _columns(run, share="routingAgreement")),
    ]
    return [chart for chart in charts if chart]


def _columns(run: Run, **columns: str) -> list[Curve]:
    """A curve for each column of the metrics that has values, by the name that it is given."""
    return [
        Curve(name, points)
        for name, key in columns.items()
        if (points := [(row["step"], row[key]) for row in run.steps if row.get(key) is not None])
    ]
