"""Policy gradient with a group baseline, as in GRPO: each episode is measured against its group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rljob.core.types import Datum, Group, Sample, TrainingData

NORMALISED = ("GRPO", "GSPO")
"""The losses whose advantages are divided by the group's standard deviation."""
ROUNDING = 5e-7
"""Rewards within a few float32 steps of each other are equal."""


@dataclass(frozen=True)
class PolicyGradient:
    """An `Algorithm` that gives every sampled token its episode's advantage."""

    loss: str
    mask_truncated: bool

    async def prepare(self, group: Group) -> TrainingData:
        values = advantages([episode.reward for episode in group.episodes], self.loss)
        data = [
            datum(sample, advantage)
            for episode, advantage in zip(group.episodes, values, strict=True)
            if advantage is not None and not (episode.truncated and self.mask_truncated)
            for sample in episode.samples
            if np.count_nonzero(sample.trained)
        ]
        return TrainingData(data, values, has_signal=any(one.advantages.any() for one in data))


def datum(sample: Sample, advantage: float) -> Datum:
    each = np.full(len(sample.tokens), advantage, np.float32)
    return Datum(
        sample.tokens, sample.trained, each, sample.logprobs, sample.routing, sample.images
    )


def advantages(rewards: Sequence[float | None], loss: str) -> list[float | None]:
    """Each reward less the mean of those that were scored. None stays None."""
    scored = [reward for reward in rewards if reward is not None]
    if not scored or math.isclose(min(scored), max(scored), rel_tol=ROUNDING, abs_tol=1e-12):
        return [None if reward is None else 0.0 for reward in rewards]
    mean = math.fsum(scored) / len(scored)
    scale = 1.0
    if loss in NORMALISED:
        scale = math.hypot(*(reward - mean for reward in scored)) / math.sqrt(len(scored) - 1)
    return [None if reward is None else (reward - mean) / scale for reward in rewards]
