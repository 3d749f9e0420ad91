"""Fits passes into memory: by smaller micro-batches first, and by recomputing layers last."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import nn

from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.models.support import invalid

log = logging.getLogger(__name__)

MEASURED_MARGIN = 0.95
"""The share of the memory that activations may take. The allocator cannot use every byte."""
FEWEST_TOKENS = 2048
"""Smaller packs share so few prompts that it is quicker to recompute every layer of large ones."""
BACK_OFF = 0.8
"""After running out of memory, the next try keeps this share of the activations."""


def usable_bytes() -> float:
    """All that this process may hold of its GPU."""
    free, total = torch.cuda.mem_get_info()
    allowed: float = total * torch.cuda.get_per_process_memory_fraction()
    return min(free + torch.cuda.memory_reserved(), allowed)


class Activations:
    """How many tokens' activations fit, and so how many layers a pass must recompute."""

    def __init__(self, model: CausalLM, budget: int, *, recompute_all: bool = False) -> None:
        """`budget` is the most tokens that a pack would have, memory aside."""
        if recompute_all and not model.supports_gradient_checkpointing:
            name = type(model).__name__
            raise invalid(f"{name} does not support training.gradientCheckpointing.")
        self._model, self.recompute_all = model, recompute_all
        self._fewest = min(FEWEST_TOKENS, budget // 8)
        self.capacity = math.inf
        """The most tokens that a pass holds without recomputing more than it was asked to."""
        self._long_capacity = math.inf
        """The same, as far as longer samples have shown it. Their failures do not shrink packs."""

    @cached_property
    def _layers(self) -> list[nn.Module]:
        """The layers that can be recomputed. Each is, while its own `training` is set."""
        if not self._model.supports_gradient_checkpointing:
            return []
        self._model.gradient_checkpointing_enable({"use_reentrant": False})
        return list(decoder_layers(self._model))

    def recomputed(self, size: int) -> int:
        """How many layers a pass of `size` tokens recomputes in its backward pass."""
        if self.recompute_all:
            return len(self._layers)
        if size <= self.capacity:
            return 0
        count = len(self._layers)
        # Recomputed layers still keep their inputs, and one at a time has its activations.
        kept = min(self.capacity, self._long_capacity) / size
        return min(count, math.ceil(count * (1 - kept)) + 1)

    @contextlib.contextmanager
    def fitting(self, size: int) -> Iterator[None]:
        """Set the model up for a pass of `size` tokens."""
        # The first layers, as the others' activations are freed by the time that they run again.
        layers = self._layers[:count] if (count := self.recomputed(size)) else []
        for layer in layers:
            layer.training = True  # Its parts stay in evaluation mode.
        try:
            yield
        finally:
            for layer in layers:
                layer.training = False

    def measure(self, run: Callable[[], object], size: int, spare: int) -> None:
        """Work the capacity out from `run`, a pass of `size` tokens, leaving `spare` bytes free."""
        if self._model.device.type != "cuda":
            return
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        taken = torch.cuda.max_memory_allocated() - before
        room = usable_bytes() - before - spare
        self._limit(max(1, size * MEASURED_MARGIN * room / taken))

    def back_off(self, size: int, *, divisible: bool) -> bool:
        """Learn that a pass of `size` tokens did not fit. Say whether another try could."""
        if not divisible and self.recomputed(size) == len(self._layers):
            return False
        if divisible or size <= self.capacity:
            self._limit(BACK_OFF * min(size, self.capacity))
        else:
            self._long_capacity = BACK_OFF * min(self.capacity, self._long_capacity)
        return True

    def _limit(self, capacity: float) -> None:
        self.capacity = capacity
        if capacity >= self._fewest:
            return
        if self._layers and not self.recompute_all:
            log.warning("Only %d tokens fit in a pass: recomputing every layer", capacity)
            self.recompute_all, self.capacity = True, math.inf
        else:
            log.warning("Only %d tokens fit in a pass, so training is slow", capacity)
