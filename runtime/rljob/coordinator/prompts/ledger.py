"""Which prompts have been drawn, and which of those still have no outcome."""

import functools
import heapq
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from rljob.coordinator.prompts.curriculum import Curriculum, Observation
from rljob.coordinator.prompts.mix import Mix
from rljob.core.types import Draw
from rljob.store.checkpoints import LedgerState


class Epochs:
    """One dataset's rows, in an endless sequence of shuffled epochs."""

    def __init__(
        self, name: str | None, rows: int, seed: int, state: LedgerState, adaptive: bool
    ) -> None:
        self._name, self._rows = name, rows
        self._order = functools.lru_cache(maxsize=2)(functools.partial(shuffled, name, rows, seed))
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
        return Draw(index, epoch, int(self._order(epoch)[position]), dataset=self._name)

    def settle(self, draw: Draw) -> None:
        self._unsettled.remove(draw.index)

    def state(self, trained: int | None = None) -> LedgerState:
        return LedgerState(
            drawn=self._drawn,
            unsettled=sorted(self._unsettled),
            curriculum=bytes(self.curriculum) if self.curriculum else None,
            trained=trained,
        )


class Ledger:
    """Hands out the rows of a job's dataset, or those of a mix in the ratio of its weights.

    The ratio is kept among the places in batches. A skipped row leaves its place to another of its
    dataset, so each place ends as one trained group.
    """

    def __init__(
        self, rows: int | Mix, seed: int, state: LedgerState, *, adaptive: bool = False
    ) -> None:
        self._mix = rows if isinstance(rows, Mix) else None
        self._datasets: dict[str | None, Epochs] = {}
        self._trained = Counter[str | None]()
        if isinstance(rows, Mix):
            for name, numbers in rows.rows.items():
                own = state.mix.get(name, LedgerState())
                self._datasets[name] = Epochs(name, len(numbers), seed, own, adaptive)
                self._trained[name] = own.trained or 0
        else:
            self._datasets[None] = Epochs(None, rows, seed, state, adaptive)
        # The batches that were open at the checkpoint are dealt again.
        self._places = self._trained.copy()

    def draw(self, replacing: Draw | None = None) -> Draw:
        """Take a row of the dataset whose turn it is, or one more of the dataset of `replacing`."""
        if replacing:
            return self._datasets[replacing.dataset].draw()
        return self._datasets[self._mix.due(self._places) if self._mix else None].draw()

    def place(self, draw: Draw) -> None:
        """Note that a row has opened a place in a batch, which ends its dataset's turn."""
        self._places[draw.dataset] += 1

    def rests(self, draw: Draw) -> bool:
        curriculum = self._datasets[draw.dataset].curriculum
        return bool(curriculum and curriculum.rests(draw))

    def task_row(self, draw: Draw) -> int:
        """The row's number in the task, which counts on through all datasets of a mix."""
        return self._mix.rows[draw.dataset][draw.row] if self._mix and draw.dataset else draw.row

    def settle(self, trained: Iterable[Draw], skipped: Iterable[Draw] = ()) -> None:
        """Record the outcomes of the oldest open batch."""
        for draw in trained:
            self._datasets[draw.dataset].settle(draw)
            self._trained[draw.dataset] += 1
        for draw in skipped:
            self._datasets[draw.dataset].settle(draw)

    def observe(self, observations: Mapping[Draw, Observation]) -> None:
        """Show each curriculum only its own dataset's tries, as rewards differ in scale."""
        for name, epochs in self._datasets.items():
            if epochs.curriculum:
                own = {draw: seen for draw, seen in observations.items() if draw.dataset == name}
                epochs.curriculum.observe(own)

    def state(self) -> LedgerState:
        if not self._mix:
            return self._datasets[None].state()
        return LedgerState(
            mix={name: self._datasets[name].state(self._trained[name]) for name in self._mix.rows}
        )


def shuffled(name: str | None, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The order of a dataset's rows in one epoch."""
    # Checkpoints depend on this order, and numpy never changes RandomState's stream.
    own = [zlib.crc32(name.encode())] if name else []
    return np.random.RandomState([seed, epoch, *own]).permutation(rows)
