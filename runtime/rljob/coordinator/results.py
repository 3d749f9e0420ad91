"""An evaluation's figures, what they rest on, and which step they make the best."""

from collections.abc import Callable, KeysView
from dataclasses import dataclass, field
from statistics import fmean, stdev

from rljob.api.status import EvaluationStatus
from rljob.api.task import EvaluationSet
from rljob.core.types import Episode
from rljob.telemetry.records import means, teacher_gaps

MOST_FAILED = 0.2
"""If rewards fail on more than this share of the samples, the rest are not to be trusted."""
LEAST_RANKED = 0.5
"""A result must rest on more than this share of its samples to make its step the best."""


@dataclass
class Tally:
    """One held-out set's scores, as its prompts come in."""

    settings: EvaluationSet
    total: int
    rewarded: bool = True
    """If no reward applies to the set, its figure is the teacher's KL."""
    gaps: list[tuple[float, int]] = field(default_factory=list)
    """For each prompt that a teacher scored: the sum of its tokens' gaps, and their number."""
    rewards: list[list[float]] = field(default_factory=list)
    passed: list[bool] = field(default_factory=list)
    """These two have an entry for each prompt that could be judged."""
    parts: list[dict[str, float]] = field(default_factory=list)
    """Each prompt's mean of each reward and metric."""
    lengths: list[int] = field(default_factory=list)
    truncated: int = 0
    errors: list[str] = field(default_factory=list)
    cause: str | None = None
    """Why the first sample that is missing from a figure is."""

    def add(self, episodes: list[Episode]) -> None:
        self.errors += [episode.error for episode in episodes if episode.error]
        self.lengths += [episode.length for episode in episodes]
        self.truncated += sum(episode.truncated for episode in episodes)
        if len(gaps := teacher_gaps(episodes)):
            self.gaps.append((float(gaps.sum()), len(gaps)))
        if not self.rewarded:
            return
        if scored := [episode.reward for episode in episodes if episode.reward is not None]:
            self.rewards.append(scored)
            self.parts.append(means(one.rewards for one in episodes if one.reward is not None))
        verdicts = [self.settings.passes(one.reward, one.rewards) for one in episodes]
        if any(verdict is not None for verdict in verdicts):
            self.passed.append(any(verdicts))
        if len(scored) < len(episodes):
            self.skip(self.errors[0] if self.errors else "no reward applied to a sample")
        elif None in verdicts:
            self.skip(f"passOn names {self.settings.pass_on}, which did not apply to a sample")

    def skip(self, cause: str) -> None:
        self.cause = self.cause or cause

    @property
    def samples(self) -> int:
        return self.total * self.settings.samples_per_prompt

    @property
    def void(self) -> bool:
        return len(self.errors) > MOST_FAILED * self.samples

    def result(self, step: int) -> EvaluationStatus:
        rewards, passed = ([], []) if self.void else (self.rewards, self.passed)
        scored = list(map(len, self.rewards))
        scored = scored if self.rewarded else [self.settings.samples_per_prompt] * len(self.gaps)
        tokens = sum(count for _, count in self.gaps)
        of_prompts, lengths = list(map(fmean, rewards)), self.lengths
        # Further metrics are left out, as the user's code may make up any number of them.
        parts = {name: round(x, 6) for name, x in means(self.parts).items() if "/" not in name}
        return EvaluationStatus(
            name=self.settings.name,
            step=step,
            reward=round(fmean(of_prompts), 6) if rewards else None,
            pass_at_k=round(fmean(passed), 6) if passed else None,
            k=self.settings.samples_per_prompt,
            unscored=self.samples - sum(scored),
            prompts=len(scored),
            pass_prompts=len(self.passed) if self.rewarded else len(scored),
            total_prompts=self.total,
            teacher_kl=round(sum(gap for gap, _ in self.gaps) / tokens, 6) if tokens else None,
            standard_error=_standard_error(of_prompts),
            rewards=parts if rewards else None,
            completion_length=round(fmean(lengths), 2) if lengths else None,
            max_completion_length=max(lengths, default=None),
            truncated=round(self.truncated / len(lengths), 6) if lengths else None,
        )

    def gap(self, step: int, *, ranked: bool) -> str:
        """Say what the result lacks. `ranked` says that this set picks the best checkpoint."""
        result = self.result(step)
        if self.void:
            return (
                f"{result.name} has no result at step {step}, as {len(self.errors)} of "
                f"{self.samples} samples could not be scored: {self.errors[0]}"
            )
        scored = self.samples - result.unscored
        text = (
            f"{result.name} at step {step} rests on {result.pass_prompts} of {self.total} prompts"
        )
        if result.k > 1 and result.unscored:
            text += f" and {scored} of {self.samples} samples"
        if ranked and _coverage(result) <= LEAST_RANKED:
            text += ", too few to pick the best checkpoint"
        return f"{text}: {self.cause}"


class EvaluationResults:
    """What the evaluations so far have found."""

    def __init__(self, on_results: Callable[[list[EvaluationStatus]], None]) -> None:
        self._on_results = on_results
        self.latest: list[EvaluationStatus] = []
        self._first: dict[int, EvaluationStatus] = {}
        """The first set's result, by step."""
        self.inherited = 0
        """The steps up to this have no checkpoint in this run, so none of them is the best."""

    def add(self, results: list[EvaluationStatus]) -> None:
        self.latest = results
        self._first[results[0].step] = results[0]
        self._on_results(results)

    @property
    def steps(self) -> KeysView[int]:
        return self._first.keys()

    @property
    def best(self) -> int | None:
        """The trained step that scored highest, or with no rewards came nearest to the teacher.

        A missing sample counts as 0, or as the lowest result if that is less. Else a step could
        win because its hardest prompts went unscored.
        """
        scored = [(one.reward, one) for one in self._first.values() if one.reward is not None]
        floor = min([0, *(reward for reward, _ in scored)])
        ranked = [
            ((reward - floor) * _coverage(one), _coverage(one), one.step)
            for reward, one in scored
            if self._is_ranked(one)
        ]
        if not scored:
            whole = filter(self._is_ranked, self._first.values())
            ranked = [(-one.teacher_kl, 0, one.step) for one in whole if one.teacher_kl is not None]
        return max(ranked)[-1] if ranked else None

    def _is_ranked(self, result: EvaluationStatus) -> bool:
        return result.step > self.inherited and _coverage(result) > LEAST_RANKED


def _standard_error(of_prompts: list[float]) -> float | None:
    """That of the mean. It is over prompts, as a prompt's samples are not independent."""
    return round(stdev(of_prompts) / len(of_prompts) ** 0.5, 6) if len(of_prompts) > 1 else None


def _coverage(result: EvaluationStatus) -> float:
    """The share of its samples that were scored. Older results do not tell."""
    return 1 - result.unscored / (result.total_prompts * result.k) if result.total_prompts else 1
