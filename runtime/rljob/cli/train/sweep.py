"""`submit --sweep`: the values of a sweep's jobs, and their names."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rljob.api.manifest import MAX_NAME
from rljob.cli.overrides import QUOTED, Override
from rljob.core.digest import digest
from rljob.core.errors import JobError, Reason

MOST_JOBS = 100
SHORTEST_STEM, DIGEST_LENGTH = 12, 4
TOKEN = re.compile(rf"(?<![^\s,\[{{]){QUOTED}|.", re.DOTALL)
"""A character, or a text in quotes. As in YAML, a quote within a word begins nothing."""

Point = tuple[Override, ...]
"""One job's value on each axis of a sweep."""


def points(arguments: Sequence[str]) -> list[Point]:
    """Every combination of the values in each `PATH=A,B,C`."""
    axes = [Override.parse(argument, "--sweep") for argument in arguments]
    values = [[replace(axis, text=text.strip()) for text in _split(axis.text)] for axis in axes]
    for axis, own in zip(axes, values, strict=True):
        if not all(one.text for one in own):
            problem = 'a value is missing. Write null to remove the field, or "" for no text'
            raise JobError(Reason.INVALID_MANIFEST, f"{axis}: {problem}")
        if [other.keys for other in axes].count(axis.keys) > 1:
            problem = f"--sweep names {axis.path} twice. Give all its values at once"
            raise JobError(Reason.INVALID_MANIFEST, problem)
    if (count := math.prod(map(len, values))) > MOST_JOBS:
        problem = f"--sweep would make {count:,} jobs, and the limit is {MOST_JOBS}"
        raise JobError(Reason.INVALID_MANIFEST, problem)
    return list(itertools.product(*values))


def job_names(sweep: str, chosen: Sequence[Point]) -> list[str]:
    """A name for each job, such as `digits-lr-3e-5`. More values leave the earlier names alone."""
    names = ["-".join([sweep, *(f"{_key(one)}-{_value(one)}" for one in at)]) for at in chosen]
    counts = Counter(names)
    return [
        name if len(name) <= MAX_NAME and counts[name] == 1 else _with_digest(sweep, point)
        for name, point in zip(names, chosen, strict=True)
    ]


def describe(point: Point) -> str:
    return " ".join(f"{one.path}={one.text}" for one in point)


def _split(text: str) -> Iterator[str]:
    """Split at the commas that are not within brackets, braces or quotes."""
    depth, value = 0, ""
    for token in TOKEN.findall(text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and depth <= 0:
            yield value
            value = ""
        else:
            value += token
    yield value


def _key(override: Override) -> str:
    """The field in a word, or in its initials if it has several: `rank`, `lr`, `loss`."""
    key = [key for key in override.keys if key not in ("name", "value") and not key.isdecimal()][-1]
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)
    return ("".join(word[0] for word in words) if len(words) > 1 else "".join(words)).lower() or "x"


def _value(override: Override) -> str:
    text = override.text.rstrip("/").rpartition("/")[2].lower()
    text = re.sub(r"(?<![a-z])\.(?=\d)", "p", re.sub(r"^-(?=[\d.])", "minus", text))
    return "-".join(re.findall("[a-z0-9]+", text)) or "x"


def _with_digest(sweep: str, point: Point) -> str:
    """A name for a job whose usual one is too long, or is another's too."""
    room = MAX_NAME - DIGEST_LENGTH - 2
    values = "-".join(map(_value, point))[: room - min(len(sweep), SHORTEST_STEM)].rstrip("-")
    stem = sweep[: room - len(values)].rstrip("-")
    return f"{stem}-{values}-{digest([sweep, describe(point)])[:DIGEST_LENGTH]}"
