"""The process that prepares a task's files, and then ends: its memory goes with it."""

import hashlib
import itertools
import json
import math
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from rljob.api import limits
from rljob.api.spec import Spec
from rljob.api.task import Dataset
from rljob.core.errors import Reason
from rljob.core.redact import public_name
from rljob.core.workspace import Workspace, explain, find
from rljob.task.code.archive import RecordedCode, prepare
from rljob.task.data import sources
from rljob.task.data.files import TOO_DEEP, TOO_LARGE, Record, invalid
from rljob.task.data.kinds import RowKinds
from rljob.task.data.parts import is_image
from rljob.task.data.pictures import PicturePlacer
from rljob.task.data.rows import DatasetSummary, Prompt, Row, write_rows

Answers = Literal["all", "some", "none"]
"""How many rows must have an answer."""
VERL_ANSWER = "reward_model.ground_truth"
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
COMMON_PACKAGES = sys.stdlib_module_names | {"numpy", "pandas"}
"""The packages whose values every process can unpickle."""


class DatasetLoader:
    """Fills the workspace from the user's `folder`, and turns each dataset into checked rows."""

    def __init__(
        self, folder: Path | None, workspace: Workspace, blind: str | None, find_kinds: bool = False
    ) -> None:
        """`blind` says why the model cannot be shown pictures, if it cannot."""
        self.folder, self.workspace = folder and folder.resolve(), workspace
        self._blind, self._find_kinds = blind, find_kinds

    def prepare(self, spec: Spec, archive: bytes | None) -> RecordedCode:
        """Fill the workspace and enter it."""
        recorded = prepare(spec, self.folder, archive, self.workspace)
        self.workspace.enter()
        return recorded

    def read(
        self, dataset: Dataset, path: Path, answers: Answers, limit: int | None
    ) -> DatasetSummary:
        digest = hashlib.sha256()
        names: dict[str, None] = {}
        notes: list[str] = []
        warnings: dict[str, str] = {}
        unanswered, numbers = 0, itertools.count()
        kinds = RowKinds((dataset.prompt_column, dataset.answer_column, VERL_ANSWER))
        # The workspace is a copy: what lies above it is not what lies above the user's folder.
        above = ".." in Path(dataset.source).parts
        root = self.folder if above and self.folder else self.workspace.code
        transform = dataset.transform and find(
            dataset.transform, Reason.INVALID_DATASET, "dataset.transform"
        )

        placer = PicturePlacer(dataset, (root, self.folder or root), self._blind)

        def load(found: Record) -> Row | None:
            nonlocal unanswered
            where = found.where
            digest.update(_canonical(found, dataset))
            record = _match_case(_decoded(found), dataset)
            if transform:
                if (changed := _transformed(transform, record, where)) is None:
                    return None
                record = changed
            row, unseen = _row(found, record, placer)
            if row.answer is None and answers == "all":
                raise invalid(where, _missing("answerColumn", dataset.answer_column, record))
            unanswered += row.answer is None
            for warning in filter(None, [unseen, *_warnings(row, record, dataset)]):
                warnings.setdefault(warning, where)
            names.update(dict.fromkeys(record))
            if self._find_kinds:
                kinds.add(next(numbers), len(row.packed), where.rpartition(",")[0], record)
            return row

        def rows() -> Iterator[Row]:
            for found in sources.records(dataset, root, path.parent, notes):
                try:
                    if row := load(found):
                        yield row
                except RecursionError:
                    raise invalid(found.where, TOO_DEEP) from None

        count = write_rows(path, islice(rows(), limit))
        source = public_name(dataset.source)
        if not count:
            raise invalid(source, "it has no rows" + (" after the transform" if transform else ""))
        if dataset.image_column and dataset.image_column not in names:
            raise invalid(source, _missing("imageColumn", dataset.image_column, names))
        if answers == "some" and unanswered == count:
            raise invalid(source, _missing("answerColumn", dataset.answer_column, names))
        if answers == "some" and unanswered:
            notes.append(f"{unanswered} rows have no answer: rewards that need one skip them")
        notes += [f"{where}: {warning}" for warning, where in warnings.items()]
        digest.update(str(count).encode())
        return DatasetSummary(path, digest.hexdigest(), tuple(names), tuple(notes), kinds.rows)


def _canonical(found: Record, dataset: Dataset) -> bytes:
    """What the fingerprint is made of. Checkpoints hold that, so this must never change."""
    if not isinstance(found.stored, dict):
        raise invalid(found.where, f"a row must be an object, not {type(found.stored).__name__}")
    stored = _match_case(found.stored, dataset)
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


def _match_case(record: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Give the prompt and answer columns the letter case that the spec uses."""
    for wanted in (dataset.prompt_column, dataset.answer_column):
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


def _row(found: Record, record: dict[str, Any], placer: PicturePlacer) -> tuple[Row, str | None]:
    """The checked row, and any warning about its pictures."""
    where, dataset = found.where, placer.dataset
    prompt = _lookup(record, dataset.prompt_column)
    if prompt is None:
        raise invalid(where, _missing("promptColumn", dataset.prompt_column, record))
    answer = _answer(record, dataset.answer_column)
    if answer is None and dataset.answer_column == "answer":
        answer = _answer(record, VERL_ANSWER)
    if kind := _custom_type([prompt, answer]):
        problem = f"the prompt and the answer must be plain data, but one holds a {kind}"
        raise invalid(where, f"{problem}; put that in another column")
    try:
        placed = placer.place(_prompt(where, prompt, dataset), record, found.folder)
    except ValueError as error:
        raise invalid(where, str(error)) from None
    try:
        packed = pickle.dumps(record | {placed.cell[0]: None} if placed.cell else record)
    except Exception as error:
        raise invalid(where, f"a column holds a value that cannot be stored: {error}") from None
    if len(packed) > limits.ROW_BYTES:
        raise invalid(where, TOO_LARGE)
    text = prompt if isinstance(prompt, str) and prompt != placed.prompt else None
    return Row(where, placed.prompt, answer, packed, cell=placed.cell, text=text), placed.warning


def _answer(record: dict[str, Any], column: str) -> Any:
    """A row's answer, or None for each way in which a table leaves a cell empty."""
    answer = _lookup(record, column)
    if isinstance(answer, float):
        return None if math.isnan(answer) else answer
    if isinstance(answer, str):
        return answer if answer.strip() else None
    return None if isinstance(answer, list) and not answer else answer


def _custom_type(value: Any) -> str | None:
    """The name of a type in it that only processes with the user's code could unpickle."""
    if is_image(value):  # it gets its standard form
        return None
    if type(value).__module__.partition(".")[0] not in COMMON_PACKAGES:
        return type(value).__name__
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return next(filter(None, map(_custom_type, value)), None)
    return None


def _warnings(row: Row, record: dict[str, Any], dataset: Dataset) -> Iterator[str]:
    if isinstance(row.prompt, str) and MESSAGES_AS_TEXT.match(row.prompt):
        yield "the prompt looks like messages, but is text; parse it in dataset.transform"
    if isinstance(row.prompt, list) and any(map(_has_null_argument, row.prompt)):
        yield (
            "a tool call has an argument that is null, or its reply a value, as the model will "
            "see. If saving the file added that, remove it in dataset.transform"
        )
    verl = _answer(record, VERL_ANSWER) if dataset.answer_column == "answer" else None
    if verl is not None and str(verl) != str(row.answer):
        yield f"the column answer is used, but {VERL_ANSWER} differs; see dataset.answerColumn"


def _has_null_argument(message: dict[str, Any]) -> bool:
    calls = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    given = [_lookup(call, "function.arguments") for call in calls if isinstance(call, dict)]
    given.append(message["content"])
    return any(value is None for one in given if isinstance(one, dict) for value in one.values())


def _prompt(where: str, prompt: Any, dataset: Dataset) -> Prompt:
    if prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise invalid(where, "the prompt is empty")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (
            message.get("content") is not None
            or message.get("tool_calls")
            or message.get("function_call")
        )
        for message in prompt
    ):
        problem = f"a prompt is text, or a list of messages with role and content: {prompt!r:.120}"
        raise invalid(where, problem)
    if dataset.format == "Raw":
        raise invalid(where, "the prompt is a list of messages, which needs dataset.format: Chat")
    # Parquet gives every message the keys of all the others, and templates test for keys.
    return [
        {"content": ""} | {key: value for key, value in message.items() if value is not None}
        for message in prompt
    ]


def _lookup(record: dict[str, Any], column: str) -> Any:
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


def _missing(field: str, column: str, names: Mapping[str, Any]) -> str:
    present = ", ".join(f"{name!r:.80}" for name in islice(names, 20))
    return f"no value in the column {column!r} (dataset.{field}). The columns are {present}"
