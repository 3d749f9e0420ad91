"""Reads CSV and TSV files as spreadsheets and programs save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rljob.api import limits
from rljob.api.task import Dataset
from rljob.core.errors import JobError
from rljob.task.data.files import (
    DataFile,
    Record,
    Records,
    invalid,
    suffix,
)

HEADER_WITHIN = 50


def read_table(file: DataFile, dataset: Dataset) -> Records:
    csv.field_size_limit(limits.ROW_BYTES)
    delimiter, header_line = _layout(file, dataset)
    header: list[str] = []
    dialect = _dialect(file, delimiter, header_line)
    for line, cells in _cells(file, delimiter, strict=True, **dialect):
        where = f"{file.name}, line {line}"
        if line == header_line:
            header = [cell.strip() for cell in cells]
            if twice := [name for name, times in Counter(header).items() if name and times > 1]:
                raise invalid(where, f"the header has the column {twice[0]!r:.80} twice")
        elif line < header_line:
            file.notes.append(f"{where} is above the header: skipped")
        elif [cell.strip().lstrip("\ufeff") for cell in cells] == header:
            file.notes.append(f"{where} repeats the header: skipped")
        elif _width(cells) > _width(header) or len(cells) < _width(header):
            raise invalid(
                where,
                f"{len(cells)} cells, but the header has {_width(header)}; "
                f"a cell that holds {delimiter!r} or a line break needs double quotes around it",
            )
        else:
            pairs = zip(header, cells, strict=False)
            yield Record(where, {name: cell for name, cell in pairs if name})


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that spreadsheets add on the right."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _cells(file: DataFile, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its first line."""
    reader = csv.reader(file.lines(), delimiter=delimiter, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"a double quote is unclosed, or not doubled inside a quoted cell ({error})"
        raise invalid(f"{file.name}, line {line}", problem) from None


def _dialect(file: DataFile, delimiter: str, header_line: int) -> dict[str, Any]:
    """The options for `csv.reader`. Spaces after all the header's delimiters are only layout."""
    header = next(cells for line, cells in _cells(file, delimiter) if line == header_line)
    dialect = {"skipinitialspace": len(header) > 1 and all(c[:1] == " " for c in header[1:])}
    if delimiter == "\t" and _has_bare_quotes(file, header_line):
        return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _has_bare_quotes(file: DataFile, header_line: int) -> bool:
    """Whether a TSV file's quotes are text, as most programs but spreadsheets write them."""
    try:
        rows = _cells(file, "\t", strict=True)
        spans = [line for line, cells in rows if any("\t" in c and "\n" in c for c in cells)]
    except JobError:
        return True
    # Two stray quotes make one cell of all the rows between them.
    lines = _cells(file, "\t", quoting=csv.QUOTE_NONE)
    if not spans or len({len(cells) for line, cells in lines if line >= header_line}) > 1:
        return False
    file.notes.append(f"{file.name}, line {spans[0]}: double quotes are read as part of the text")
    return True


def _layout(file: DataFile, dataset: Dataset) -> tuple[str, int]:
    """Find the delimiter and the header's line.

    Best is a row that names the prompt and the answer, then the first row of an even table.
    """
    wanted = {dataset.prompt_column.casefold(), dataset.answer_column.casefold()}
    # A transform may make those columns, so a name far down is only a cell's text.
    most_titles = 1 if dataset.transform else HEADER_WITHIN
    candidates = []
    for delimiter in "\t,;|" if suffix(file.name) == ".tsv" else ",;\t|":
        head = list(islice(_cells(file, delimiter), HEADER_WITHIN))
        usual = Counter(len(cells) for _, cells in reversed(head)).most_common(1)
        above = 0
        for line, cells in head:
            named = len(wanted & {cell.strip().casefold() for cell in cells})
            # A spreadsheet pads a title to the table's width, with empty cells.
            full = len(cells) == usual[0][0] and _width(cells) >= min(2, len(cells))
            even = usual[0][1] / len(head) if full and len(cells) > 1 else 0
            if (named and above <= most_titles) or (full and not above):
                candidates.append(((named, even, _width(cells), -line), delimiter, line))
            above += full
    if not candidates:
        raise invalid(file.name, "there is no header row")
    return max(candidates, key=lambda candidate: candidate[0])[1:]
