"""The built-in advantage: a reward less the mean of its group."""

import math
from collections.abc import Sequence

ROUNDING = 5e-7
"""Rewards within a few float32 steps of each other are equal."""


def centred(rewards: Sequence[float], *, normalise: bool) -> list[float]:
    """Each reward less their mean. With `normalise`, it is divided by their deviation."""
    if not (spread := deviation(rewards)):
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [(reward - mean) / (spread if normalise else 1) for reward in rewards]


def deviation(rewards: Sequence[float]) -> float:
    """The sample's standard deviation, or exactly 0 if the rewards are equal."""
    if not rewards or math.isclose(min(rewards), max(rewards), rel_tol=ROUNDING, abs_tol=1e-12):
        return 0
    mean = math.fsum(rewards) / len(rewards)
    return math.hypot(*(reward - mean for reward in rewards)) / math.sqrt(len(rewards) - 1)
