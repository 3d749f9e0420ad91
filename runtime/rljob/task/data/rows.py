"""A dataset on local disk, from which any row can be read without holding the others."""

import mmap
import pickle
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from rljob.core.inputs import Image
from rljob.task.data.parts import images_in

Messages = list[dict[str, Any]]
Prompt = str | Messages
ImageCell = tuple[str, int | list[int]]
"""A column whose pictures went into the prompt, and which of the prompt's pictures they are."""


def is_messages(value: Any) -> TypeGuard[Messages]:
    return isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


@dataclass(frozen=True)
class Row:
    where: str
    """Its file and line, for messages."""
    prompt: Prompt
    answer: Any
    packed: bytes
    """All columns. They may be large, or of the user's own types, so only workers unpack them."""
    names: tuple[str, ...] = ()
    """The columns that any row of its dataset has."""
    cell: ImageCell | None = None
    text: str | None = None
    """The prompt as the dataset has it, if that is text and its pictures made a message of it."""

    def columns(self, show: Callable[[Image], Any] = Image.open) -> dict[str, Any]:
        """The row's values, with its pictures as `show` gives them. They must be loaded."""
        columns = dict.fromkeys(self.names) | dict(pickle.loads(self.packed))
        if self.cell:
            (name, at), images = self.cell, images_in(self.prompt)
            columns[name] = (
                show(images[at]) if isinstance(at, int) else [show(images[i]) for i in at]
            )
        return columns


@dataclass(frozen=True)
class DatasetSummary:
    """What loading a dataset found."""

    path: Path
    fingerprint: str
    names: tuple[str, ...]
    notes: tuple[str, ...]
    kinds: tuple[int, ...] = ()
    """A row of each kind, if the loader was asked to find them."""


def write_rows(path: Path, rows: Iterable[Row]) -> int:
    offsets = array("Q", [0])
    with path.open("wb") as file:
        for row in rows:
            record = pickle.dumps(
                (row.where, row.prompt, row.answer, row.packed, row.cell, row.text)
            )
            offsets.append(offsets[-1] + file.write(record))
    path.with_suffix(".index").write_bytes(offsets)
    return len(offsets) - 1


class Rows:
    """The rows that `write_rows` wrote, mapped into memory."""

    def __init__(self, summary: DatasetSummary) -> None:
        self.summary = summary
        self._data = memoryview(_mapped(summary.path))
        self._offsets = memoryview(_mapped(summary.path.with_suffix(".index"))).cast("Q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        record = self._data[self._offsets[index] : self._offsets[index + 1]]
        where, prompt, answer, packed, cell, text = pickle.loads(record)
        return Row(where, prompt, answer, packed, self.summary.names, cell, text)


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
