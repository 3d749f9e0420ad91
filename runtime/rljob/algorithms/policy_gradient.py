"""From a group's rewards to the samples that the learner trains on."""

import dataclasses
import math
from collections.abc import Sequence

from rljob.api.training import Training
from rljob.core.types import Group, Sample

NORMALISED = ("GRPO", "GSPO")
ROUNDING = 5e-7
"""Rewards within a few float32 steps of each other are equal."""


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


def trainable(group: Group, values: Sequence[float | None], training: Training) -> list[Sample]:
    return [
        dataclasses.replace(sample, advantage=advantage)
        for episode, advantage in zip(group.episodes, values, strict=True)
        if advantage is not None and not (episode.truncated and training.mask_truncated)
        for sample in episode.samples
        if sample.trained.any()
    ]
