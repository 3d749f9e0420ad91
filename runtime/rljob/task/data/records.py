"""Turns a dataset's records into rows on disk: what prompts and demonstrations have in common."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from rljob.api import limits
from rljob.core.errors import Reason
from rljob.core.redact import public_name
from rljob.core.workspace import explain, find
from rljob.task.data import sources
from rljob.task.data.files import TOO_DEEP, Record, invalid
from rljob.task.data.pictures import PicturePlacer
from rljob.task.data.rows import DatasetSummary, Row, write_rows

Columns = dict[str, Any]
"""A record's values, after any transform."""


class RowWriter:
    """Reads, transforms and fingerprints one dataset's records, and keeps what it noticed."""

    def __init__(self, placer: PicturePlacer, columns: tuple[str, ...], path: Path) -> None:
        """`columns` are those whose names match in any letter case."""
        self._placer, self._columns, self._path = placer, columns, path
        self.source = public_name(placer.dataset.source or "")
        self.names: dict[str, None] = {}
        self.notes: list[str] = []
        self._warnings: dict[str, str] = {}
        self._digest = hashlib.sha256()

    def write(self, make_row: Callable[[Record, Columns], Row], limit: int | None = None) -> int:
        """Write a row for each record that the transform keeps. Returns their number."""
        dataset = self._placer.dataset
        count = write_rows(self._path, islice(self._rows(make_row), limit))
        if not count:
            after = " after the transform" if dataset.transform else ""
            raise invalid(self.source, f"it has no rows{after}")
        if dataset.image_column and dataset.image_column not in self.names:
            field = f"{self._placer.field}.imageColumn"
            raise invalid(self.source, missing(field, dataset.image_column, self.names))
        self._digest.update(str(count).encode())
        return count

    def warn(self, where: str, *warnings: str | None) -> None:
        """Note each warning, for the first row that gets it."""
        for warning in filter(None, warnings):
            self._warnings.setdefault(warning, where)

    def summary(self, kinds: tuple[int, ...] = ()) -> DatasetSummary:
        notes = (*self.notes, *(f"{where}: {text}" for text, where in self._warnings.items()))
        return DatasetSummary(self._path, self._digest.hexdigest(), tuple(self.names), notes, kinds)

    def _rows(self, make_row: Callable[[Record, Columns], Row]) -> Iterator[Row]:
        dataset, field = self._placer.dataset, f"{self._placer.field}.transform"
        transform = dataset.transform and find(dataset.transform, Reason.INVALID_DATASET, field)

        def load(found: Record) -> Row | None:
            self._digest.update(_canonical(found, self._columns))
            record = _match_case(_decoded(found), self._columns)
            if transform:
                if (changed := _transformed(transform, record, found.where)) is None:
                    return None
                record = changed
            self.names.update(dict.fromkeys(record))
            return make_row(found, record)

        for found in sources.records(dataset, self._placer.roots[0], self._path.parent, self.notes):
            try:
                if row := load(found):
                    yield row
            except RecursionError:
                raise invalid(found.where, TOO_DEEP) from None


def lookup(record: dict[str, Any], column: str) -> Any:
    if column in record:
        return record[column]
    value: Any = record
    for part in column.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict):
            value = value.get(part)
        else:
            return None
    return value


def value_in(record: dict[str, Any], column: str) -> Any:
    """A column's value, or None for each way in which a table leaves a cell empty."""
    value = lookup(record, column)
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, str):
        return value if value.strip() else None
    return None if isinstance(value, list) and not value else value


def missing(field: str, column: str, names: Mapping[str, Any]) -> str:
    present = ", ".join(f"{name!r:.80}" for name in islice(names, 20))
    return f"no value in the column {column!r} ({field}). The columns are {present}"


def _canonical(found: Record, columns: tuple[str, ...]) -> bytes:
    """What the fingerprint is made of. Checkpoints hold that, so this must never change."""
    if not isinstance(found.stored, dict):
        raise invalid(found.where, f"a row must be an object, not {type(found.stored).__name__}")
    stored = _match_case(found.stored, columns)
    return json.dumps(stored, sort_keys=True, default=_stable_text).encode()


def _decoded(found: Record) -> dict[str, Any]:
    try:
        record: dict[str, Any] = found.decode(found.stored) if found.decode else found.stored
    except (ValueError, TypeError) as error:
        raise invalid(found.where, f"a column of the type Json is not JSON: {error}") from None
    if limits.nested_deeper(record, limits.ROW_DEPTH):
        raise invalid(found.where, TOO_DEEP)
    return record


def _stable_text(value: Any) -> str:
    """Text for a value that JSON lacks, without the memory address that a repr may hold."""
    return str(value).partition(" at 0x")[0]


def _match_case(record: dict[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
    """Give these columns the letter case that the spec uses."""
    for wanted in columns:
        if wanted not in record:
            alike = [key for key in record if key.strip().casefold() == wanted.casefold()]
            if len(alike) == 1:
                record = {wanted if key in alike else key: value for key, value in record.items()}
    return record


def _transformed(transform: Any, record: dict[str, Any], where: str) -> dict[str, Any] | None:
    """Lay what the transform returns over the row, as `datasets.map` does."""
    try:
        changes = transform(record)
    except Exception as error:
        problem = f"the transform failed: {explain(error)}. The row has {', '.join(record):.500}"
        raise invalid(where, problem) from None
    if changes is None:
        return None
    if not isinstance(changes, Mapping):
        raise invalid(where, f"the transform must return a dict or None, not {changes!r:.80}")
    return record | dict(changes)
