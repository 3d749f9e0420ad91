"""A run's results in a few figures, and whether those of several runs really differ."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from rljob.api.base import Message
from rljob.api.status import EvaluationStatus, LearningWarning
from rljob.store.recipe import is_harmless
from rljob.view import facts
from rljob.view.comparison import LAST_STEPS, differences, digests_of, parsed_spec
from rljob.view.run import Run
from rljob.view.text import number

FALSE_ALARMS = 0.05
"""About how often one of several equally good runs is called the better."""
FEWEST_PROMPTS = 10
"""With fewer, the standard error is itself too uncertain."""
FIGURES = ("entropy", "teacherKL", "completionLength", "p95CompletionLength", "truncated")
SCORING = ("rewards[", "environment.", "agent.")
TOKENIZING = ("model.name", "model.revision", "model.chatTemplateArgs")
WHICH_ROWS = ("source", "config", "revision", "split")
LEAST_SCORED = 0.95
"""The share of a set that a run must have scored, as the rest may be the hardest prompts."""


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
            lasts = {run.name: last for run, last in scored}
            found.append(_judge(name, [run for run, _ in scored], lasts))
    return found


def needed_lead(prompts: int, runs: int) -> float:
    """The standard errors of a difference by which one of several runs must lead another."""
    pairs = math.comb(runs, 2)  # Bonferroni's correction, as any pair could have stood out
    z, freedom = statistics.NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / pairs), prompts - 1
    # Student's t, as the errors are estimates too: its Cornish-Fisher expansion around z.
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))


def _judge(name: str, runs: Sequence[Run], lasts: Mapping[str, EvaluationStatus]) -> Verdict:
    """Judge by the last results, as the best of many evaluations is lucky too."""
    changed = differences(runs)
    if why := _unlike_test(name, runs, changed) or _unlike_prompts(lasts):
        return Verdict(name=name, text=f"The scores are not comparable, as {why}.")
    if any(one.standard_error is None for one in lasts.values()):
        return Verdict(name=name, text="Without standard errors, a lead cannot be told from noise.")
    if (prompts := min(one.prompts or 0 for one in lasts.values())) < FEWEST_PROMPTS:
        return Verdict(name=name, text="It has too few prompts to tell a lead from noise.")

    leader, *others = sorted(lasts, key=lambda run: -(lasts[run].reward or 0))
    needed = needed_lead(prompts, len(lasts))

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
        text += " The models get other tokens, so check that the rows are the same."
    return Verdict(name=name, best=leader if len(level) == 1 else None, behind=behind, text=text)


def _unlike_test(name: str, runs: Sequence[Run], changed: Collection[str]) -> str | None:
    """What differs in how the runs read, sample or score a held-out set."""
    for path in changed:
        if path.startswith(SCORING) and not is_harmless(path):
            return f"{path} differs"
    sets = [_resolved(name, run) for run in runs]
    if not all(sets):
        return f"the spec of {runs[sets.index({})].name} does not have this set"
    digests = {digests_of(run).get(f"the evaluation set {name}") for run in runs}
    same_rows = len(digests) == 1 and None not in digests  # wherever they were read from
    for key in sets[0]:
        if any(one[key] != sets[0][key] for one in sets) and not (same_rows and key in WHICH_ROWS):
            return f"the set's {key} differs"
    # The digest is of tokens, which another model or template changes too.
    if len(digests - {None}) > 1 and not any(path.startswith(TOKENIZING) for path in changed):
        return "the set's rows differ"
    return None


def _resolved(name: str, run: Run) -> dict[str, Any]:
    """The settings that decide a set's mean reward, with those that it inherits."""
    spec = parsed_spec(run.spec)
    if not spec or not (own := next((one for one in spec.held_out if one.name == name), None)):
        return {}
    rollout = spec.rollout_of(own)
    return own.over(spec.dataset).model_dump(exclude={"mix", "curriculum"}) | {
        "maxPrompts": own.max_prompts,
        "rewards": {one.name for one in spec.rewards} if own.rewards is None else {*own.rewards},
        "temperature": own.temperature,
        "topP": (rollout.top_p or 1) if own.temperature else None,
        "topK": rollout.top_k if own.temperature else None,
        "maxTokens": rollout.max_tokens,
        "stop": rollout.stop,
    }


def _unlike_prompts(lasts: Mapping[str, EvaluationStatus]) -> str | None:
    """Why the results do not rest on the same prompts. Those of older releases do not tell."""
    for run, one in lasts.items():
        samples = (one.total_prompts or 0) * one.k
        if samples and samples - one.unscored < LEAST_SCORED * samples:
            return f"{run} scored only {samples - one.unscored} of {samples} samples"
    if len({one.total_prompts for one in lasts.values()} - {None}) > 1:
        return "the number of prompts differs"
    return None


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
