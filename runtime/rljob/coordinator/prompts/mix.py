"""Which dataset of a mix gets the next place in a batch."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from rljob.core.digest import digest


class Mix:
    """Several datasets, and the share of the trained groups that each is to have."""

    def __init__(self, rows: Mapping[str, range], weights: Mapping[str, float]) -> None:
        """`rows` has the numbers by which the task knows each dataset's rows."""
        self.rows = rows
        # As written, so that 0.3 to 0.1 is exactly 3 to 1.
        exact = {name: Fraction(str(weights[name])) for name in sorted(rows)}
        self._shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}

    def due(self, places: Counter[str | None]) -> str:
        """The dataset whose turn it is, given how many places each has had.

        This is Balinski and Young's quota method: of the datasets that are below their share, the
        one that would first fall a whole place behind. None is ever a whole place off its share.
        """
        total = places.total() + 1
        below = (name for name, share in self._shares.items() if places[name] < share * total)
        return min(below, key=lambda name: (places[name] + 1) / self._shares[name])

    def fingerprint(self, of_rows: str) -> str:
        """A digest of the rows and the shares. A ledger's state holds only for the same of both."""
        return digest([of_rows, {name: str(share) for name, share in self._shares.items()}])
