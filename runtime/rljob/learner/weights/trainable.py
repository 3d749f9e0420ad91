"""What the optimiser moves: an adapter, or full weights."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

MASTER, STEP, MOMENTS = "master", "step", ("exp_avg", "exp_avg_sq")
State = dict[str, Tensor]
"""Tensors under those names: the optimiser's state, with or without the master weights."""


class Trainable(Protocol):
    """Flat float32 weights, and the model's own copy of them, which is what replicas get."""

    master: Tensor
    partial: bool
    """Whether each rank has a part of its own in `master`, and not all ranks the same whole."""

    def refresh(self) -> None:
        """Make the model compute with `master`."""

    def reference(self) -> AbstractContextManager[None]:
        """Make the model the base model in this block."""

    def gradient(self, loss: Tensor) -> list[Tensor]:
        """Run the backward pass. Joined, the results are laid out like `master`."""
