"""What the learner answers. Free of torch, so that the coordinator can read it."""

from dataclasses import dataclass
from typing import Any

from rljob.api.wire import Probe

PEAK_MEMORY = "peakMemoryGiB"


@dataclass(frozen=True)
class Export:
    """An adapter, ready to serve."""

    config: dict[str, Any]
    weights: bytes
    """A safetensors file."""
    probe: Probe | None = None


@dataclass(frozen=True)
class Update:
    """One optimiser update. Means are over the tokens that went through the model."""

    applied: bool
    """False if the loss or gradient was not finite: the weights were left alone."""
    tokens: int
    """The trained tokens that went through the model."""
    metrics: dict[str, float]
    """All finite. One that is not, or that has no tokens to be measured on, is left out."""


class RankLost(Exception):
    """A rank's process ended, fell silent or never came. The message names it, and the cause."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message, rank)
        self.message = message
        self.rank = rank

    def __str__(self) -> str:
        return self.message
