"""Reads data files as people really save them.

Text formats are read here, not by `datasets`, whose readers guess types (`007` becomes 7, `NA`
goes missing, a date becomes a timestamp) and cannot say on which line a fault is.
"""

import json
import re
from itertools import count

from rljob.api.task import Dataset
from rljob.core.errors import JobError
from rljob.task.compression import check_compressed
from rljob.task.data.files import (
    BLOCK_BYTES,
    SAVE_AS_UTF8,
    SUFFIXES,
    TOO_DEEP,
    DataFile,
    Record,
    Records,
    invalid,
    suffix,
)
from rljob.task.data.tables import read_table

DECODER = json.JSONDecoder()
SPACE = re.compile(r"[\s\ufeff]*")


def read(file: DataFile, dataset: Dataset) -> Records:
    if (kind := suffix(file.name)) not in SUFFIXES:
        raise invalid(file.name, f"the name must end in one of {', '.join(SUFFIXES)}")
    if kind == ".parquet":
        yield from _parquet(file)
        return
    check_compressed(file.path)
    file.detect_encoding()
    try:
        yield from read_table(file, dataset) if kind in (".csv", ".tsv") else _json(file)
    except UnicodeDecodeError:
        raise invalid(file.not_utf8() or file.name, SAVE_AS_UTF8) from None


def _json(file: DataFile) -> Records:
    def parse(number: int, line: str) -> Record | None:
        if (start := _skip(line, 0)) == len(line):
            return None
        try:  # in place, as a copy of a large line may take four bytes for each character
            record, end = DECODER.raw_decode(line, start)
            if _skip(line, end) < len(line):
                raise json.JSONDecodeError("Extra data", line, end)
            return Record(f"{file.name}, line {number}", record)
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
        json.loads(next((line for line in file.lines() if not line.isspace()), ""))
    except (ValueError, RecursionError):
        return True
    return False


def _json_document(name: str, text: str) -> Records:
    """An array of records, or one record after another, decoded one at a time."""
    at = _skip(text, 0)
    if unclosed := text.startswith("[", at):
        at = _skip(text, at + 1)
    line, counted = 1, 0
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if unclosed and text[at] == "]":
            unclosed, at = False, _skip(text, at + 1)
            continue
        try:
            record, at = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _bad_json(name, getattr(error, "lineno", line), error) from None
        yield Record(f"{name}, line {line}", record)
        at = _skip(text, at)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
    if unclosed:
        raise invalid(name, "the array is never closed; is the file cut short?")


def _skip(text: str, at: int) -> int:
    """The position after any space."""
    return match.end() if (match := SPACE.match(text, at)) else at


def _bad_json(name: str, line: int, error: Exception) -> JobError:
    problem = TOO_DEEP if isinstance(error, RecursionError) else str(error).partition(";")[0]
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON: {error.msg} (column {error.colno})"
    return invalid(f"{name}, line {line}", problem)


def _parquet(file: DataFile) -> Records:
    from rljob.task.data.arrow import parquet_rows

    for index, (row, decode) in enumerate(parquet_rows(file.path)):
        yield Record(f"{file.name}, row {index}", row, decode)
