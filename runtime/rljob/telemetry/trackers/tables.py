"""The tables of completions that trackers get: a few small ones, however long the run."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from rljob.core.text import clip, plain

MOST_TABLES, LEAST_STEPS_BETWEEN = 50, 10
MOST_ROWS, ROWS_OF_A_GROUP, MOST_COLUMNS = 32, 8, 64
CELL_CHARACTERS, TABLE_BYTES = 4000, 256 << 10
T = TypeVar("T")
Cell = str | float | int | bool | None
_encode = msgspec.json.Encoder(enc_hook=str).encode


class CompletionTable(msgspec.Struct):
    """A line of `completions.jsonl`: some samples of one step."""

    step: int
    time: float
    """That of the step."""
    columns: list[str]
    rows: list[list[Cell]]


def is_due(step: int, steps: int) -> bool:
    """Whether a step of a run of `steps` gets a table."""
    return step in (1, steps) or not step % max(LEAST_STEPS_BETWEEN, math.ceil(steps / MOST_TABLES))


def table_line(groups: list[list[dict[str, Any]]], time: float) -> bytes:
    """The table of a step's samples: groups from all over it, each from its best to its worst."""
    some = _spread(groups, MOST_ROWS // min(ROWS_OF_A_GROUP, max(map(len, groups))))
    ranked = (sorted(group, key=_reward, reverse=True) for group in some)
    records = [_record(one) for group in ranked for one in _spread(group, ROWS_OF_A_GROUP)]
    columns = list({name: None for record in records for name in record})[:MOST_COLUMNS]
    names, most = [plain(name[:200]) for name in columns], CELL_CHARACTERS
    while True:
        rows = [[_cell(record.get(name), most) for name in columns] for record in records]
        line = _encode(CompletionTable(groups[0][0]["step"], time, names, rows))
        if len(line) <= TABLE_BYTES or most < 8:
            return line
        most //= 2


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    return [items[at * (len(items) - 1) // (count - 1)] for at in range(count)]


def _reward(sample: Mapping[str, Any]) -> float:
    return -math.inf if sample["reward"] is None else float(sample["reward"])


def _record(sample: Mapping[str, Any]) -> dict[str, Any]:
    own = ("step", "dataset", "row", "prompt", "completion", "answer", "reward", "advantage")
    record = {name: sample[name] for name in (*own, "length") if name in sample}
    extra = sample.get("extra", {})
    record |= {f"extra/{name}" if name in record else name: extra[name] for name in extra}
    return record | {f"rewards/{name}": value for name, value in sample["rewards"].items()}


def _cell(value: Any, most: int) -> Cell:
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53):
        return value
    return plain(clip(_text(value), most))


def _text(value: Any) -> str:
    """Text as it is, and messages as a line each. Pictures are left out."""
    match value:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image"}:
            return "[picture]"
        case {"role": role}:
            parts = (value.get(key) for key in ("reasoning_content", "content", "tool_calls"))
            return " ".join([f"{role}:", *map(_text, filter(None, parts))])
        case [dict(), *_]:
            return "\n".join(map(_text, value))
    return json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
