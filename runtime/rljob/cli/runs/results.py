"""A run's results in a few figures, and whether those of several runs really differ."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from rljob.api.base import Message
from rljob.api.status import EvaluationStatus, LearningWarning
from rljob.view import facts
from rljob.view.comparison import LAST_STEPS, differences
from rljob.view.run import Run
from rljob.view.text import number

FALSE_ALARMS = 0.05
"""How often, at most, one of several equally good runs is called the better."""
FEWEST_PROMPTS = 10
"""With fewer, the standard error is itself too uncertain."""
FIGURES = ("entropy", "teacherKL", "completionLength", "p95CompletionLength", "truncated")
SCORING = ("rewards[", "environment.", "agent.")
PACE_ONLY = (".concurrency", ".spread", ".processes", ".retries", ".replicas")
SAME_ROWS = ("source", "split", "config", "revision", "maxPrompts", "rewards")


class HeldOutResult(Message):
    last: EvaluationStatus
    best: EvaluationStatus | None
    """The one with the highest reward, and the earliest among equals."""


class RunResults(Message):
    """What `compare` shows of one run. Training's figures are means over its last steps."""

    name: str
    phase: str
    step: int
    progress: str
    reward: float | None
    reward_standard_error: float | None
    rewards: dict[str, float]
    figures: dict[str, float]
    """Columns of the metrics, by their names."""
    evaluation: dict[str, HeldOutResult]
    step_seconds: float | None
    """The median over all steps."""
    tokens_per_second: float | None
    training_seconds: float | None
    warnings: list[LearningWarning] = Field(default=[])

    @classmethod
    def of(cls, run: Run) -> Self:
        last, status = run.steps[-LAST_STEPS:], run.status
        rewards, seconds = _column(last, "reward"), _column(run.steps, "stepSeconds")
        own = [line.get("rewards") or {} for line in last]
        names = dict.fromkeys(name for line in own for name in line if "/" not in name)
        tokens = sum(_column(run.steps, "tokens"))
        error = statistics.stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else None
        return cls(
            name=run.name,
            phase=status.phase,
            step=status.step,
            progress=facts.progress(run),
            reward=_means(last, ["reward"]).get("reward"),
            reward_standard_error=error,
            rewards=_means(own, names),
            figures=_means(last, FIGURES),
            evaluation=_held_out(run.evaluations or status.evaluation or []),
            step_seconds=statistics.median(seconds) if seconds else None,
            tokens_per_second=tokens / sum(seconds) if tokens and sum(seconds) else None,
            training_seconds=sum(seconds + _column(run.warm_start, "stepSeconds")) or None,
            warnings=status.warnings or [],
        )


class Verdict(Message):
    """What the last evaluations on one held-out set show."""

    name: str
    best: str | None = None
    """The run that is ahead of every other by more than the noise, if one is."""
    behind: list[str] = Field(default=[])
    """The runs that are behind the highest by more than the noise."""
    text: str


def verdicts(runs: Sequence[Run], results: Sequence[RunResults]) -> list[Verdict]:
    """A verdict for each held-out set on which several runs have a reward."""
    found = []
    for name in dict.fromkeys(name for one in results for name in one.evaluation):
        scored = [
            (run, result.last)
            for run, one in zip(runs, results, strict=True)
            if (result := one.evaluation.get(name)) and result.last.reward is not None
        ]
        if len(scored) > 1:
            changed = differences([run for run, _ in scored])
            found.append(_judge(name, {run.name: last for run, last in scored}, changed))
    return found


def _judge(name: str, lasts: Mapping[str, EvaluationStatus], changed: Iterable[str]) -> Verdict:
    """Judge by the last results, as the best of many evaluations is lucky too."""
    rows = [f"evaluation.datasets[{name}].{key}" for key in SAME_ROWS]
    scoring = [
        p for p in changed if p in rows or (p.startswith(SCORING) and not p.endswith(PACE_ONLY))
    ]
    if scoring:
        return Verdict(name=name, text=f"The scores are not comparable, as {scoring[0]} differs.")
    if any(one.standard_error is None for one in lasts.values()):
        return Verdict(name=name, text="Without standard errors, a lead cannot be told from noise.")
    if any((one.prompts or 0) < FEWEST_PROMPTS for one in lasts.values()):
        return Verdict(name=name, text="It has too few prompts to tell a lead from noise.")

    leader, *others = sorted(lasts, key=lambda run: -(lasts[run].reward or 0))
    pairs = math.comb(len(lasts), 2)  # Bonferroni's correction, as any pair could have stood out
    needed = statistics.NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / pairs)

    def lead(run: str) -> float:
        return (lasts[leader].reward or 0) - (lasts[run].reward or 0)

    def error(run: str) -> float:
        return math.hypot(lasts[leader].standard_error or 0, lasts[run].standard_error or 0)

    behind = [run for run in others if lead(run) > needed * error(run)]
    level = [leader, *(run for run in others if run not in behind)]
    if len(level) == 1:
        text = f"{leader} is ahead, by {number(lead(others[0]))} ± {number(error(others[0]))}."
    elif behind:
        verb = "is" if len(behind) == 1 else "are"
        text = f"{_both(level)} are within the noise of each other. {_both(behind)} {verb} behind."
    else:
        text = "The differences are within the noise."
    if len({one.step for one in lasts.values()}) > 1:
        text += " The results are of different steps."
    if any(path.endswith(".py") or path == "code" for path in changed):
        text += " The code differs, so check that the rewards mean the same."
    if f"the evaluation set {name}" in changed:
        text += " Its rows or their prompts differ."
    return Verdict(name=name, best=leader if len(level) == 1 else None, behind=behind, text=text)


def _both(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _held_out(evaluations: Sequence[EvaluationStatus]) -> dict[str, HeldOutResult]:
    found = {}
    for name, last in {one.name: one for one in evaluations}.items():
        scored = (one for one in evaluations if one.name == name and one.reward is not None)
        best = max(scored, key=lambda one: one.reward or 0, default=None)
        found[name] = HeldOutResult(last=last, best=best)
    return found


def _column(lines: Sequence[Mapping[str, Any]], name: str) -> list[float]:
    return [value for line in lines if isinstance(value := line.get(name), int | float)]


def _means(lines: Sequence[Mapping[str, Any]], names: Iterable[str]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name in names if (values := _column(lines, name))}
