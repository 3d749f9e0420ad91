"""The best and the worst of any number of samples, with only those held in memory."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from rljob.store.samples import SavedSample


@dataclass
class Repeated:
    """A sample, and how often the policy wrote just that for its prompt in its step."""

    sample: SavedSample
    times: int = 1


def figures(sample: SavedSample) -> dict[str, float]:
    """All that a sample can be ranked by. A reward that is called `length` is `rewards.length`."""
    own = {"reward": sample.reward, "length": sample.length, "advantage": sample.advantage}
    rewards = {f"rewards.{n}" if n in own else n: value for n, value in sample.rewards.items()}
    return rewards | {name: value for name, value in own.items() if value is not None}


class Ranking:
    """Keeps `count` samples at each end of a figure, the newer among equals, and sums them all."""

    def __init__(self, by: str | None, count: int) -> None:
        self.by, self._count = by or "reward", count
        self.total = self.truncated = self.failed = 0
        self.steps: set[int] = set()
        self.figures: Counter[str] = Counter()
        """How many samples have each figure."""
        self._sums: dict[str, float] = defaultdict(float)
        self._kept: dict[str, Repeated] = {}

    def add(self, sample: SavedSample) -> None:
        """Add a sample. They must come step by step."""
        if sample.step not in self.steps:
            kept = {id(one) for some in self._ends() for one in some}
            self._kept = {key: one for key, one in self._kept.items() if id(one) in kept}
        self.steps.add(sample.step)
        self.total += 1
        self.truncated += sample.truncated
        self.failed += bool(sample.error)
        for name, value in figures(sample).items():
            self.figures[name] += 1
            self._sums[name] += value
        self._kept.setdefault(repr(sample), Repeated(sample, 0)).times += 1

    def mean(self, name: str) -> float | None:
        return self._sums[name] / self.figures[name] if name in self.figures else None

    def sections(self) -> dict[str, list[Repeated]]:
        """The samples by title. The best lie in the upper half of the figure's range."""
        highest, lowest, others, failed = self._ends()
        middle = (self._value(highest[0]) + self._value(lowest[0])) / 2 if highest else 0
        own = self.by == "reward"
        sections = {
            "Best" if own else f"Highest {self.by}": [
                one for one in highest if self._value(one) >= middle
            ],
            "Worst" if own else f"Lowest {self.by}": [
                one for one in lowest if self._value(one) < middle
            ],
            "Without a reward" if own else f"Without {self.by}": others,
            "Not scored": failed,
        }
        return {title: some for title, some in sections.items() if some}

    def in_order(self) -> list[Repeated]:
        """The samples that are kept, from the highest down."""
        highest, lowest, others, failed = self._ends()
        ends = {id(one): one for one in (*highest, *lowest)}.values()
        return [*sorted(ends, key=self._value, reverse=True), *others, *failed]

    def _ends(self) -> list[list[Repeated]]:
        """The highest, the lowest, those that lack the figure, and those that failed to get it."""
        newest = sorted(self._kept.values(), key=lambda one: -one.sample.step)
        ranked = [one for one in newest if self.by in figures(one.sample)]
        rest = [one for one in newest if self.by not in figures(one.sample)]
        ends = (
            sorted(ranked, key=self._value, reverse=True),
            sorted(ranked, key=self._value),
            [one for one in rest if not one.sample.error],
            [one for one in rest if one.sample.error],
        )
        return [some[: self._count] for some in ends]

    def _value(self, one: Repeated) -> float:
        return figures(one.sample)[self.by]
