"""Policy gradient with a group baseline, as in GRPO, and on-policy distillation on top of it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rljob.algorithms import advantages
from rljob.api.training import Training
from rljob.core.types import Datum, Episode, Group, PreparedGroup, Sample, TrainingData

NORMALISED = ("GRPO", "GSPO")
"""The losses whose advantages are by default divided by the group's standard deviation."""
Estimator = Callable[[list[float], list[int]], Awaitable[list[float]]]
"""Gives an advantage for each of a group's scored episodes, from their rewards and lengths."""


@dataclass(frozen=True)
class PolicyGradient:
    """An `Algorithm` that gives every sampled token its episode's advantage.

    With a teacher, each token also gains by how much likelier the teacher finds it. That is the
    gradient of the policy's KL divergence from the teacher, with no discount.
    """

    training: Training
    teacher_weight: float = 0
    estimator: Estimator | None = None
    """The user's own, in place of the group's baseline."""

    @property
    def needs_whole_batch(self) -> bool:
        return self._scale == "Batch"

    @property
    def _scale(self) -> str:
        default = "Group" if self.training.loss.name in NORMALISED else "None"
        return self.training.advantage.scale or default

    async def prepare(self, group: Group) -> TrainingData:
        scored = [episode for episode in group.episodes if episode.reward is not None]
        rewards = _rewards(scored)
        if self.estimator and len(scored) >= min(2, len(group.episodes)):
            values = await self.estimator(rewards, [episode.length for episode in scored])
        else:
            values = advantages.centred(rewards, normalise=self._scale == "Group")
        each = iter(values)
        return self._training_data(
            group,
            [self._unscored(one) if one.reward is None else next(each) for one in group.episodes],
        )

    def finish(self, groups: list[PreparedGroup]) -> list[PreparedGroup]:
        """Divide the advantages by the standard deviation of all the batch's rewards."""
        episodes = [episode for one in groups for episode in one.group.episodes]
        scale = advantages.deviation(_rewards(episodes)) or 1

        def scaled(one: PreparedGroup) -> TrainingData:
            values = [value and value / scale for value in one.training.advantages]
            return self._training_data(one.group, values)

        return [replace(one, training=scaled(one)) for one in groups]

    def _unscored(self, episode: Episode) -> float | None:
        """An episode to which no reward applies can still learn from a teacher."""
        return 0.0 if self.teacher_weight and not episode.error else None

    def _training_data(self, group: Group, values: list[float | None]) -> TrainingData:
        by_sequence = self.training.loss.aggregation == "Sequence"
        data = [
            datum(sample, value, self.teacher_weight, episode.length if by_sequence else 1)
            for episode, value in zip(group.episodes, values, strict=True)
            if value is not None and not (episode.truncated and self.training.mask_truncated)
            for sample in episode.samples
            if np.count_nonzero(sample.trained)
        ]
        return TrainingData(data, values, has_signal=any(one.advantages.any() for one in data))


def datum(sample: Sample, advantage: float, teacher_weight: float = 0, divisor: int = 1) -> Datum:
    """A sample to train on, in which each trained token weighs 1 / `divisor`."""
    each = np.full(len(sample.tokens), advantage, np.float32)
    if sample.teacher_logprobs is not None:
        gain = np.nan_to_num(sample.teacher_logprobs - sample.logprobs) * sample.trained
        each += np.float32(teacher_weight) * gain
    weights = sample.trained if divisor == 1 else (sample.trained / divisor).astype(np.float32)
    rest = sample.routing, sample.images, sample.candidates
    return Datum(sample.tokens, weights, each, sample.logprobs, *rest)


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]
