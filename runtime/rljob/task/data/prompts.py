"""Makes checked rows of a dataset of prompts."""

import itertools
import pickle
import re
import sys
from pathlib import Path
from typing import Any, Literal

from rljob.api import limits
from rljob.api.task import Dataset
from rljob.task.data.files import TOO_LARGE, Record, invalid
from rljob.task.data.kinds import RowKinds
from rljob.task.data.parts import is_image
from rljob.task.data.pictures import PicturePlacer, PlacedPrompt
from rljob.task.data.records import Columns, RowWriter, lookup, missing, value_in
from rljob.task.data.rows import DatasetSummary, Prompt, Row

Answers = Literal["all", "some", "none"]
"""How many rows must have an answer."""
VERL_ANSWER = "reward_model.ground_truth"
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
COMMON_PACKAGES = sys.stdlib_module_names | {"numpy", "pandas"}
"""The packages whose values every process can unpickle."""


def read_prompts(
    placer: PicturePlacer, path: Path, answers: Answers, limit: int | None, find_kinds: bool
) -> DatasetSummary:
    dataset = placer.dataset
    columns = dataset.prompt_column, dataset.answer_column
    writer, kinds = RowWriter(placer, columns, path), RowKinds((*columns, VERL_ANSWER))
    unanswered, numbers = 0, itertools.count()

    def make_row(found: Record, record: Columns) -> Row:
        nonlocal unanswered
        row, unseen = _row(found, record, placer)
        if row.answer is None and answers == "all":
            raise invalid(row.where, missing("dataset.answerColumn", dataset.answer_column, record))
        unanswered += row.answer is None
        writer.warn(row.where, unseen, doubt("prompt", row.prompt, placer.field))
        writer.warn(row.where, _other_answer(row, record, dataset))
        if find_kinds:
            kinds.add(next(numbers), len(row.packed), row.where.rpartition(",")[0], record)
        return row

    count = writer.write(make_row, limit)
    if answers == "some" and unanswered == count:
        problem = missing("dataset.answerColumn", dataset.answer_column, writer.names)
        raise invalid(writer.source, problem)
    if answers == "some" and unanswered:
        writer.notes.append(f"{unanswered} rows have no answer: rewards that need one skip them")
    return writer.summary(kinds.rows)


def checked(where: str, what: str, value: Any, placer: PicturePlacer) -> Prompt:
    """Text, or messages with no null values. `what` is the value's name in an error."""
    if value == [] or (isinstance(value, str) and not value.strip()):
        raise invalid(where, f"the {what} is empty")
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(map(_is_message, value)):
        problem = f"a {what} is text, or a list of messages with role and content: {value!r:.120}"
        raise invalid(where, problem)
    if placer.dataset.format == "Raw":
        problem = f"the {what} is a list of messages, which needs {placer.field}.format: Chat"
        raise invalid(where, problem)
    # Parquet gives every message the keys of all the others, and templates test for keys.
    return [
        {"content": ""} | {key: one for key, one in message.items() if one is not None}
        for message in value
    ]


def with_pictures(
    prompt: Prompt, found: Record, record: Columns, placer: PicturePlacer
) -> PlacedPrompt:
    try:
        return placer.place(prompt, record, found.folder)
    except ValueError as error:
        raise invalid(found.where, str(error)) from None


def pack(where: str, value: Any) -> bytes:
    """The value as a row stores it, if it can."""
    try:
        packed = pickle.dumps(value)
    except Exception as error:
        raise invalid(where, f"a column holds a value that cannot be stored: {error}") from None
    if len(packed) > limits.ROW_BYTES:
        raise invalid(where, TOO_LARGE)
    return packed


def doubt(what: str, value: Prompt, field: str) -> str | None:
    """Why the model may not see what the user meant."""
    if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
        return f"the {what} looks like messages, but is text; parse it in {field}.transform"
    if isinstance(value, list) and any(map(_has_null_argument, value)):
        return (
            "a tool call has an argument that is null, or its reply a value, as the model will "
            f"see. If saving the file added that, remove it in {field}.transform"
        )
    return None


def custom_type(value: Any) -> str | None:
    """The name of a type in it that only processes with the user's code could unpickle."""
    if is_image(value):  # it gets its standard form
        return None
    if type(value).__module__.partition(".")[0] not in COMMON_PACKAGES:
        return type(value).__name__
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return next(filter(None, map(custom_type, value)), None)
    return None


def _row(found: Record, record: Columns, placer: PicturePlacer) -> tuple[Row, str | None]:
    """The checked row, and any warning about its pictures."""
    where, dataset = found.where, placer.dataset
    prompt = lookup(record, dataset.prompt_column)
    if prompt is None:
        raise invalid(where, missing("dataset.promptColumn", dataset.prompt_column, record))
    answer = value_in(record, dataset.answer_column)
    if answer is None and dataset.answer_column == "answer":
        answer = value_in(record, VERL_ANSWER)
    if kind := custom_type([prompt, answer]):
        problem = f"the prompt and the answer must be plain data, but one holds a {kind}"
        raise invalid(where, f"{problem}; put that in another column")
    placed = with_pictures(checked(where, "prompt", prompt, placer), found, record, placer)
    packed = pack(where, record | {placed.cell[0]: None} if placed.cell else record)
    text = prompt if isinstance(prompt, str) and prompt != placed.prompt else None
    return Row(where, placed.prompt, answer, packed, cell=placed.cell, text=text), placed.warning


def _other_answer(row: Row, record: Columns, dataset: Dataset) -> str | None:
    verl = value_in(record, VERL_ANSWER) if dataset.answer_column == "answer" else None
    if verl is not None and str(verl) != str(row.answer):
        return f"the column answer is used, but {VERL_ANSWER} differs; see dataset.answerColumn"
    return None


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    calls = value.get("tool_calls") or value.get("function_call")
    return value.get("content") is not None or bool(calls)


def _has_null_argument(message: dict[str, Any]) -> bool:
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    given = [lookup(call, "function.arguments") for call in calls if isinstance(call, dict)]
    given.append(message["content"])
    return any(value is None for one in given if isinstance(one, dict) for value in one.values())
