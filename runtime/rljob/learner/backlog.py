"""Holds an update's samples until there is equal work for every rank. Free of torch."""

import bisect

from rljob.api.spec import Spec
from rljob.core.types import Sample
from rljob.learner.model.packing import Branch, plan, size_of

MISMATCH_SAMPLES = 8
"""The samples that measure the mismatch when none has an advantage."""


class Backlog:
    """Work is dealt as whole packs, so a prompt is computed once wherever one rank would do so.

    `budget` is the scorer's: the most tokens in a pack, or 0 if each sample runs alone.
    """

    def __init__(self, spec: Spec, ranks: int) -> None:
        self._training, self._ranks = spec.training, ranks
        self._reset()

    def _reset(self) -> None:
        self._trained = 0
        self._signal = False
        self._waiting: list[Sample] = []
        self._idle: list[Sample] = []

    def add(self, samples: list[Sample]) -> None:
        for sample in samples:
            if sample.trained[:1].any():
                raise ValueError("A sample's first token cannot be trained: nothing predicts it.")
            if count := int(sample.trained.sum()):
                self._trained += count
                if sample.advantage or self._training.loss.kl_coefficient:
                    self._waiting.append(sample)
                    self._signal = True
                elif len(self._idle) < MISMATCH_SAMPLES:
                    self._idle.append(sample)

    def deal_full(self, budget: int) -> list[list[Sample]]:
        """Each rank's samples, as equally many full packs. The rest goes on waiting."""
        packs = plan(self._waiting, budget or self._training.micro_batch_tokens, share=budget > 0)
        full = max(len(packs) - 1, 0) // self._ranks * self._ranks
        self._waiting = samples_of(packs[full:])
        return self._deal(packs[:full])

    def deal_rest(self, budget: int) -> tuple[list[list[Sample]], int]:
        """End the update: each rank's last samples, and the count of all its trained tokens."""
        samples, trained = self._waiting if self._signal else self._idle, self._trained
        self._reset()
        if self._ranks == 1:
            return [samples], trained

        def packs(size: int) -> list[list[Branch]]:
            return plan(samples, size, share=budget > 0)

        # The smallest packs that take no more rounds than the largest would.
        largest = budget or self._training.micro_batch_tokens
        places = -(-len(packs(largest)) // self._ranks) * self._ranks
        size = bisect.bisect(range(largest), False, key=lambda size: len(packs(size)) <= places)
        return self._deal(packs(size)), trained

    def _deal(self, packs: list[list[Branch]]) -> list[list[Sample]]:
        """Round by round, the largest pack goes to the rank that has the fewest tokens."""
        shares: list[list[list[Branch]]] = [[] for _ in range(self._ranks)]
        packs = sorted(packs, key=size_of, reverse=True)
        for first in range(0, len(packs), self._ranks):
            lightest = sorted(shares, key=lambda share: sum(map(size_of, share)))
            for share, pack in zip(lightest, packs[first : first + self._ranks], strict=False):
                share.append(pack)
        return [samples_of(share) for share in shares]


def samples_of(packs: list[list[Branch]]) -> list[Sample]:
    return [branch.sample for branches in packs for branch in branches]
