"""`submit --sweep`: the values of a sweep's jobs, and their names."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rljob.api.manifest import MAX_NAME
from rljob.cli.overrides import QUOTED, Override
from rljob.core.digest import digest
from rljob.core.errors import JobError, Reason
from rljob.core.redact import MASK

MOST_JOBS = 100
SHORTEST_STEM, DIGEST_LENGTH = 12, 6
SPELT_OUT = re.compile(r"-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?|(?!minus)[a-z][a-z0-9]*")
"""The values of which a name loses nothing: a number, or a word in lower case."""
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


def _job_name(sweep: str, point: Point) -> str:
    """A job's name, such as `digits-lr-3e-5`. The sweep's other values have no say in it."""
    point = _in_order(point)
    name = "-".join(filter(None, [sweep, *(part(one) for one in point for part in (_key, _value))]))
    if len(name) <= MAX_NAME and all(map(_is_spelt_out, point)):
        return name
    room = MAX_NAME - DIGEST_LENGTH - 1
    if len(name) > room:
        values = "-".join(filter(None, map(_value, point)))
        values = values[: room - 1 - min(len(sweep), SHORTEST_STEM)].rstrip("-")
        name = f"{sweep[: room - 1 - len(values)].rstrip('-')}-{values}".rstrip("-")
    return f"{name}-{digest([sweep, *([one.keys, one.text] for one in point)])[:DIGEST_LENGTH]}"


def job_names(sweep: str, chosen: Sequence[Point]) -> list[str]:
    names = [_job_name(sweep, point) for point in chosen]
    for name, point in zip(names, chosen, strict=True):
        if (first := chosen[names.index(name)]) != point:
            problem = f"--sweep: two jobs would be named {name}, that of {describe(first)} too"
            raise JobError(Reason.INVALID_MANIFEST, f"{problem}. Give the sweep another --name")
    return names


def describe(point: Point) -> str:
    return " ".join(f"{one.path}={one.shown}" for one in _in_order(point))


def _in_order(point: Point) -> Point:
    """The same values, whatever the order of the flags."""
    return tuple(sorted(point, key=lambda one: one.keys))


def _is_spelt_out(one: Override) -> bool:
    """Whether no other value of the field reads the same in a name."""
    return one.shown == one.text and bool(SPELT_OUT.fullmatch(one.text) or one.is_choice)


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
    text = override.shown.replace(MASK, "").rstrip("/").rpartition("/")[2].lower()
    text = re.sub(r"(?<![a-z])\.(?=\d)", "p", re.sub(r"^-(?=[\d.])", "minus", text))
    return "-".join(re.findall("[a-z0-9]+", text))
