"""Which prompts have been drawn, and which of those still have no outcome."""

import functools
import heapq

import numpy as np
from numpy.typing import NDArray

from rljob.coordinator.curriculum import Curriculum
from rljob.core.types import Draw
from rljob.store.checkpoints import LedgerState


class Ledger:
    def __init__(self, rows: int, seed: int, state: LedgerState, *, adaptive: bool = False) -> None:
        self._rows, self._seed = rows, seed
        self._drawn = state.drawn
        self._unsettled = set(state.unsettled)
        self._again = sorted(state.unsettled)
        self.curriculum = Curriculum(rows, seed, state.curriculum) if adaptive else None

    def draw(self) -> Draw:
        """Take the next row. Those that were in flight at the checkpoint come first."""
        if self._again:
            index = heapq.heappop(self._again)
        else:
            index, self._drawn = self._drawn, self._drawn + 1
            self._unsettled.add(index)
        epoch, position = divmod(index, self._rows)
        return Draw(index, epoch, int(_order(self._rows, self._seed, epoch)[position]))

    def settle(self, draw: Draw) -> None:
        self._unsettled.remove(draw.index)

    def state(self) -> LedgerState:
        levels = bytes(self.curriculum) if self.curriculum else None
        return LedgerState(drawn=self._drawn, unsettled=sorted(self._unsettled), curriculum=levels)


@functools.lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # Checkpoints depend on this order, and numpy never changes RandomState's stream.
    return np.random.RandomState([seed, epoch]).permutation(rows)
