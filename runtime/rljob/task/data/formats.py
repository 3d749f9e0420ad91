"""Reads data files as people really save them.

Text formats are read here, not by `datasets`, whose readers guess types (`007` becomes 7, `NA`
goes missing, a date becomes a timestamp) and cannot say on which line a fault is.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from rljob.api import limits
from rljob.api.task import Dataset
from rljob.core.errors import JobError, Reason
from rljob.task.compression import check_compressed, open_unpacked

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x1f]")
"""Bytes, such as a terminal's colour codes, for which chardet takes text to be binary."""
NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|^\xef\xbb\xbf")
"""A whole word of accents, or UTF-8's byte order mark."""
SAVE_AS_UTF8 = "this is not UTF-8; save the file as UTF-8"
BLOCK_BYTES, SAMPLE_BLOCKS = 4096, 64
SPACE = re.compile(r"[\s\ufeff]*")
HEADER_WITHIN = 50
TOO_DEEP = f"the row is nested more than {limits.ROW_DEPTH} deep, which is the limit"
TOO_LARGE = f"the row is larger than {limits.in_mib(limits.ROW_BYTES)}, which is the limit"


class Record(NamedTuple):
    where: str
    """Its place, such as `data.csv, line 7`."""
    stored: Any
    decode: Callable[[Any], Any] | None = None
    """Gives the values that were saved, if the format stores them another way."""


Records = Iterator[Record]


def invalid(where: str, problem: str) -> JobError:
    return JobError(Reason.INVALID_DATASET, f"{where}: {problem}")


def suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


@dataclass
class DataFile:
    """A data file on the local disk."""

    path: Path
    name: str
    """What the user calls it."""
    notes: list[str] = field(default_factory=list)
    """Guesses that the user should know about."""
    encoding: str = "utf-8"

    def records(self, dataset: Dataset) -> Records:
        if (kind := suffix(self.name)) not in SUFFIXES:
            raise invalid(self.name, f"the name must end in one of {', '.join(SUFFIXES)}")
        if kind == ".parquet":
            yield from _parquet(self)
            return
        import chardet

        check_compressed(self.path)
        sample = CONTROLS.sub(b" ", self._sample())
        found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
        self.encoding = found["encoding"] or "utf-8"
        if self.encoding == "cp1252" and (where := self._not_utf8()):
            if self._would_garble():
                raise invalid(where, SAVE_AS_UTF8)
            self.notes.append(f"{where} is not UTF-8: read as Latin-1 (Windows-1252)")
        try:
            yield from _table(self, dataset) if kind in (".csv", ".tsv") else _json(self)
        except UnicodeDecodeError:
            raise invalid(self._not_utf8() or self.name, SAVE_AS_UTF8) from None

    def open(self, encoding: str | None = None) -> IO[Any]:
        return open_unpacked(self.path, encoding)

    def lines(self) -> Iterator[str]:
        with self.open(self.encoding) as stream:
            lines = iter(lambda: stream.readline(limits.ROW_BYTES + 1), "")
            yield from map(self._within_limit, count(1), lines)

    def _within_limit(self, number: int, line: str) -> str:
        if len(line) > limits.ROW_BYTES:
            raise invalid(f"{self.name}, line {number}", TOO_LARGE)
        return line

    def _sample(self) -> bytes:
        """The file's start, and its first blocks that are not ASCII, however far down they lie."""
        with self.open() as stream:
            head: bytes = stream.read(BLOCK_BYTES)
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise invalid(self.name, "this is a spreadsheet or a zip archive; export it as CSV")
            if head.startswith(b"version https://git-lfs"):
                raise invalid(self.name, "this is a Git LFS pointer, not data; run `git lfs pull`")
            blocks = iter(lambda: stream.read(BLOCK_BYTES), b"")
            telling = (block for block in blocks if not block.isascii())
            return head + b"".join(islice(telling, SAMPLE_BLOCKS))

    def _not_utf8(self) -> str | None:
        """The place of the first line that is not UTF-8."""
        with self.open() as stream:
            for number, line in enumerate(stream, 1):
                if not _is_utf8(line):
                    return f"{self.name}, line {number}"
        return None

    def _would_garble(self) -> bool:
        """Whether Windows-1252 would garble a line, which is in UTF-8 or in another script.

        No library tells a little Western text from a little Cyrillic or Shift-JIS.
        """
        with self.open() as stream:
            accented = (line for line in stream if not line.isascii())
            return any(_is_utf8(line) or NOT_WESTERN.search(line) for line in accented)


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line


def _json(file: DataFile) -> Records:
    def parse(number: int, line: str) -> Record | None:
        try:
            line = line.strip().lstrip("\ufeff")
            return Record(f"{file.name}, line {number}", json.loads(line)) if line else None
        except (ValueError, RecursionError) as error:
            raise _bad_json(file.name, number, error) from None

    if _is_document(file):
        with file.open(file.encoding) as stream:
            yield from _json_document(file.name, stream.read())
    else:  # with no variable for a line, which would keep a large one while its row is stored
        yield from filter(None, map(parse, count(1), file.lines()))


def _is_document(file: DataFile) -> bool:
    """Whether records may span lines or share one. Either suffix may hold either layout."""
    with file.open(file.encoding) as stream:
        starts = iter(lambda: stream.readline(BLOCK_BYTES), "")
        first = next((start.strip() for start in starts if start.strip()), "")
    if first.startswith("[") or first == "{":
        return True
    if suffix(file.name) != ".json":
        return False
    try:
        json.loads(next((line for line in file.lines() if line.strip()), "").strip())
    except (ValueError, RecursionError):
        return True
    return False


def _json_document(name: str, text: str) -> Records:
    """An array of records, or one record after another, decoded one at a time."""
    decoder = json.JSONDecoder()

    def skip(position: int) -> int:
        return match.end() if (match := SPACE.match(text, position)) else position

    at = skip(0)
    if unclosed := text.startswith("[", at):
        at = skip(at + 1)
    line, counted = 1, 0
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if unclosed and text[at] == "]":
            unclosed, at = False, skip(at + 1)
            continue
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _bad_json(name, getattr(error, "lineno", line), error) from None
        yield Record(f"{name}, line {line}", record)
        at = skip(at)
        if text.startswith(",", at):
            at = skip(at + 1)
    if unclosed:
        raise invalid(name, "the array is never closed; is the file cut short?")


def _bad_json(name: str, line: int, error: Exception) -> JobError:
    problem = TOO_DEEP if isinstance(error, RecursionError) else str(error).partition(";")[0]
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON: {error.msg} (column {error.colno})"
    return invalid(f"{name}, line {line}", problem)


def _table(file: DataFile, dataset: Dataset) -> Records:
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


def _parquet(file: DataFile) -> Records:
    from rljob.task.data.arrow import parquet_rows

    for index, (row, decode) in enumerate(parquet_rows(file.path)):
        yield Record(f"{file.name}, row {index}", row, decode)
