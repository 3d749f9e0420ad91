"""What the optimiser moves: an adapter, or full weights."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor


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
