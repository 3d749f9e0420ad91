"""Finds a row of each kind in a dataset, as rewards often treat the kinds differently."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

MOST_VALUES = 64
"""A column with more is taken for free text or an id, and not for a category."""
LONGEST_VALUE = 100
MOST_COLUMNS = 200


Example = tuple[int, int]
"""A row's size and its index. The smallest of a kind is the likeliest to fit the model."""


class RowKinds:
    """A row of each file, of each type in a column, and of each category in one."""

    def __init__(self, free_text: Collection[str]) -> None:
        self._free_text = free_text
        self._shapes: dict[object, Example] = {}
        self._files: dict[object, Example] = {}
        self._values: defaultdict[str, dict[object, Example]] = defaultdict(dict)

    def add(self, index: int, size: int, file: str, record: dict[str, Any]) -> None:
        def note(seen: dict[object, Example], kind: object, most: float) -> bool:
            if fits := kind in seen or len(seen) <= most:
                seen[kind] = min(seen.get(kind, (size, index)), (size, index))
            return fits

        note(self._files, file, math.inf)
        for name, value in _cells(record):
            short = isinstance(value, str) and len(value) <= LONGEST_VALUE
            is_label = short or isinstance(value, int)
            known = note(self._shapes, (name, type(value)), MOST_COLUMNS)
            if known and is_label and name not in self._free_text:
                note(self._values[name], value, MOST_VALUES)

    @property
    def rows(self) -> tuple[int, ...]:
        """The rows, with those of the broadest kinds first."""
        categories = [seen for seen in self._values.values() if len(seen) <= MOST_VALUES]
        groups = sorted([self._shapes, self._files, *categories], key=len)
        return tuple(dict.fromkeys(index for group in groups for _, index in group.values()))


def _cells(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield name, value
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
