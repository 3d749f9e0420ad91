"""Finds a row of each kind in a dataset, as rewards often treat the kinds differently."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

MOST_VALUES = 64
"""A column with more is taken for free text or an id, and not for a category."""
LONGEST_VALUE = 100
MOST_COLUMNS = 200


class RowKinds:
    """The first row of each file, of each type in a column, and of each category in one."""

    def __init__(self, free_text: Collection[str]) -> None:
        self._free_text = free_text
        self._shapes: dict[tuple[str, type], int] = {}
        self._files: dict[str, int] = {}
        self._values: defaultdict[str, dict[object, int]] = defaultdict(dict)

    def add(self, index: int, file: str, record: dict[str, Any]) -> None:
        self._files.setdefault(file, index)
        for name, value in _cells(record):
            if len(self._shapes) < MOST_COLUMNS:
                self._shapes.setdefault((name, type(value)), index)
            is_label = isinstance(value, bool) or (
                isinstance(value, str) and len(value) <= LONGEST_VALUE
            )
            known = is_label and name not in self._free_text and (name, type(value)) in self._shapes
            if known and len(seen := self._values[name]) <= MOST_VALUES:
                seen.setdefault(value, index)

    @property
    def rows(self) -> tuple[int, ...]:
        """The rows, with those that the fewest others resemble first."""
        categories = [seen for seen in self._values.values() if len(seen) <= MOST_VALUES]
        groups: list[dict[Any, int]] = [self._shapes, self._files, *categories]
        groups.sort(key=len)
        return tuple(dict.fromkeys(index for group in groups for index in group.values()))


def _cells(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield name, value
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
