"""A data file on the local disk: its name, its encoding and its lines."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from rljob.api import limits
from rljob.core.errors import JobError, Reason
from rljob.task.compression import open_unpacked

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
TOO_DEEP = f"the row is nested more than {limits.ROW_DEPTH} deep, which is the limit"
TOO_LARGE = f"the row is larger than {limits.in_mib(limits.ROW_BYTES)}, which is the limit"


class Record(NamedTuple):
    where: str
    """Its place, such as `data.csv, line 7`."""
    stored: Any
    decode: Callable[[Any], Any] | None = None
    """Gives the values that were saved, if the format stores them another way."""
    folder: str = ""
    """Where its file is: a URL, or a path that may start at the job's code."""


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

    def detect_encoding(self) -> None:
        import chardet

        sample = CONTROLS.sub(b" ", self._sample())
        found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
        self.encoding = found["encoding"] or "utf-8"
        if self.encoding == "cp1252" and (where := self.not_utf8()):
            if self._would_garble():
                raise invalid(where, SAVE_AS_UTF8)
            self.notes.append(f"{where} is not UTF-8: read as Latin-1 (Windows-1252)")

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

    def not_utf8(self) -> str | None:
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
