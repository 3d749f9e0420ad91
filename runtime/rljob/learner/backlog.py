"""Holds data until it fills a micro-batch for each rank, and drops what has no advantage."""

import bisect

from rljob.api.training import Training
from rljob.core.types import Datum
from rljob.learner.model.packing import Branch, data_of, plan, size_of

MISMATCH_SEQUENCES = 8
"""The sequences that measure the mismatch when none has an advantage."""


class Backlog:
    """An update's data that waits. It leaves in whole packs, which keep their prompts shared.

    `budget` is the forward pass's: the most tokens in a pack, or 0 if each sequence runs alone.
    `share` is whether its packs hold a common beginning once.
    """

    def __init__(self, training: Training, ranks: int, *, share: bool = True) -> None:
        self._training, self._ranks, self._share = training, ranks, share
        self._reset()

    def _reset(self) -> None:
        self._weight = 0.0
        self._waiting: list[Datum] = []
        self._idle: list[Datum] = []

    def add(self, data: list[Datum]) -> None:
        for datum in data:
            if datum.trained[:1].any():
                raise ValueError("A sequence's first token cannot be trained: nothing predicts it.")
            if weight := float(datum.weights.sum()):
                self._weight += weight
                if datum.advantages[datum.trained].any() or not self._training.loss.needs_advantage:
                    self._waiting.append(datum)
                elif len(self._idle) < MISMATCH_SEQUENCES:
                    self._idle.append(datum)

    def take_full(self, budget: int) -> list[list[Datum]]:
        """Take equally many full packs for each rank. At least the last pack goes on waiting."""
        size = budget or self._training.micro_batch_tokens
        packs = plan(self._waiting, size, share=self._share and budget > 0)
        full = max(len(packs) - 1, 0) // self._ranks * self._ranks
        self._waiting = data_of(packs[full:])
        return self._balance(packs[:full])

    def take_rest(self, budget: int) -> tuple[list[list[Datum]], float]:
        """Take each rank's last data, with the weight of all the update's tokens."""
        data, weight = self._waiting or self._idle, self._weight
        self._reset()
        if self._ranks == 1:
            return [data], weight

        def packs(size: int) -> list[list[Branch]]:
            return plan(data, size, share=self._share and budget > 0)

        # The smallest packs that take no more rounds than the largest would.
        largest = budget or self._training.micro_batch_tokens
        places = -(-len(packs(largest)) // self._ranks) * self._ranks
        size = bisect.bisect(range(largest), False, key=lambda size: len(packs(size)) <= places)
        return self._balance(packs(size)), weight

    def _balance(self, packs: list[list[Branch]]) -> list[list[Datum]]:
        """Give, in each round, the largest pack to the rank with the fewest tokens."""
        shares: list[list[list[Branch]]] = [[] for _ in range(self._ranks)]
        packs = sorted(packs, key=size_of, reverse=True)
        for first in range(0, len(packs), self._ranks):
            lightest = sorted(shares, key=lambda share: sum(map(size_of, share)))
            for share, pack in zip(lightest, packs[first : first + self._ranks], strict=False):
                share.append(pack)
        return [data_of(share) for share in shares]
