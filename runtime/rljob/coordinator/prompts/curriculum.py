"""The adaptive curriculum: rows that lately gave no signal sit out most epochs.

The epochs and their order stay as they are, so each row still has one outcome in each. A row's
level, which is one byte, says in how many of them it is tried.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from rljob.core.types import Draw, Group, TrainingData

PERIODS = (1, 1, 1, 1, 1, 2, 4, 8, 16)
"""By level: a row is tried in one of this many epochs. Checkpoints hold the levels."""
SIGNAL, UNTRIED, SOLVED = 0, 4, len(PERIODS) - 1
"""Each try without signal adds a level. A hard row often fails all its samples by chance, so one
that has given signal is forgiven four times."""


@dataclass(frozen=True)
class Observation:
    """What one try has shown of a row."""

    has_signal: bool = False
    rewards: tuple[float, ...] = ()
    reward_failed: bool = False
    """For some samples. If so, a lack of signal may be a grader's fault."""

    @classmethod
    def of(cls, group: Group, training: TrainingData) -> Self:
        rewards = tuple(one.reward for one in group.episodes if one.reward is not None)
        return cls(training.has_signal, rewards, any(one.error for one in group.episodes))


class Curriculum:
    """Says which rows rest in which epoch, by what their last tries have shown."""

    def __init__(self, rows: int, seed: int, levels: bytes | None = None) -> None:
        self._levels = bytearray(levels or bytes([UNTRIED]) * rows)
        # These spread the tries of resting rows over the epochs, so that no epoch is empty.
        self._phases = np.random.RandomState(seed).bytes(rows)

    def __bytes__(self) -> bytes:
        return bytes(self._levels)

    def rests(self, draw: Draw) -> bool:
        return (draw.epoch + self._phases[draw.row]) % PERIODS[self._levels[draw.row]] != 0

    def observe(self, observations: Mapping[Draw, Observation]) -> None:
        """Take in one step's tries, in the order of their draws and not of their arrival."""
        rewards = {reward for seen in observations.values() for reward in seen.rewards}
        # Rewards have no known scale, so a row is solved if all its samples got the step's best.
        best = {max(rewards)} if len(rewards) > 1 else None
        for draw in sorted(observations):
            seen, level = observations[draw], self._levels[draw.row]
            if seen.has_signal:
                level = SIGNAL
            elif not seen.reward_failed:
                level = SOLVED if set(seen.rewards) == best else min(level + 1, SOLVED)
            self._levels[draw.row] = level
