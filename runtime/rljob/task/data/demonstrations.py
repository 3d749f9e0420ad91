"""Makes checked rows of demonstrations: each a prompt, with its `Continuation` as answer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.api.datasets import Demonstrations
from rljob.task.data.files import Record, invalid
from rljob.task.data.parts import image_parts, is_text
from rljob.task.data.pictures import PicturePlacer
from rljob.task.data.prompts import checked, custom_type, doubt, pack, with_pictures
from rljob.task.data.records import Columns, RowWriter, lookup, missing, value_in
from rljob.task.data.rows import DatasetSummary, Messages, Prompt, Row

FIELD = "warmStart.dataset"
MAY_BE_NULL = ("default", "const")
"""The keys of a JSON schema whose value may be null."""


@dataclass(frozen=True)
class Continuation:
    """What a demonstration has after its prompt."""

    said: Prompt
    """Text if the format is Raw. Else messages, of which the first and the last are trained."""
    tools: list[dict[str, Any]] | None = None


def is_trained(message: dict[str, Any]) -> bool:
    """Whether it is the assistant's, and not left out by a weight of 0, as in OpenAI's files."""
    return message["role"] == "assistant" and message.get("weight") != 0


def read_demonstrations(
    placer: PicturePlacer, settings: Demonstrations, path: Path
) -> DatasetSummary:
    own = settings.completion_column, settings.messages_column, settings.tools_column
    writer = RowWriter(placer, (placer.dataset.prompt_column, *own), path)
    writer.write(RowMaker(placer, settings, writer))
    named = settings.tools_column != Demonstrations.model_fields["tools_column"].default
    if named and not {settings.tools_column, settings.tools_column.split(".")[0]} & {*writer.names}:
        problem = missing(f"{FIELD}.toolsColumn", settings.tools_column, writer.names)
        raise invalid(writer.source, problem)
    return writer.summary()


@dataclass(frozen=True)
class RowMaker:
    placer: PicturePlacer
    settings: Demonstrations
    writer: RowWriter

    def __call__(self, found: Record, record: Columns) -> Row:
        where = found.where
        prompt, said = self._prompt_and_completion(where, record)
        tools = _tools(where, value_in(record, self.settings.tools_column))
        if kind := custom_type([prompt, said, tools]):
            raise invalid(where, f"a demonstration must be plain data, but this holds a {kind}")
        self.writer.warn(where, doubt("prompt", prompt, FIELD), doubt("completion", said, FIELD))
        if self.placer.dataset.format == "Raw":
            placed = with_pictures(prompt, found, record, self.placer)
            completion = Continuation(said)
            if tools:
                unseen = f"the model does not see the column {self.settings.tools_column}"
                self.writer.warn(where, f"{unseen}: tools need {FIELD}.format: Chat")
        else:
            given = _as_messages(prompt, "user")
            chat = given + _as_messages(said, "assistant")
            placed = with_pictures(chat, found, record, self.placer)
            assert not isinstance(placed.prompt, str)
            prompt, turns = _split(where, placed.prompt, len(given))
            completion = Continuation(turns, tools)
        self.writer.warn(where, placed.warning)
        pack(where, (prompt, completion))
        return Row(where, prompt, completion, b"")

    def _prompt_and_completion(self, where: str, record: Columns) -> tuple[Prompt, Prompt]:
        """The checked columns. A whole chat is the completion of no prompt."""
        settings, prompt_column = self.settings, self.placer.dataset.prompt_column
        if (said := value_in(record, settings.completion_column)) is not None:
            if (prompt := lookup(record, prompt_column)) is None:
                raise invalid(where, missing(f"{FIELD}.promptColumn", prompt_column, record))
            if isinstance(said, int | float):
                said = json.dumps(said)
            elif isinstance(said, dict) and "role" in said:
                said = [said]
            prompt = checked(where, "prompt", prompt, self.placer)
            return prompt, checked(where, "completion", said, self.placer)
        field = f"{FIELD}.completionColumn"
        if (chat := value_in(record, settings.messages_column)) is None:
            if lookup(record, settings.completion_column) is not None:
                raise invalid(where, f"the completion is empty ({field})")
            other = f", or in {settings.messages_column!r} ({FIELD}.messagesColumn)"
            problem = missing(field, settings.completion_column, record)
            raise invalid(where, problem.replace(f"({field})", f"({field}){other}", 1))
        if (messages := _objects(chat)) is None or not all("role" in one for one in messages):
            wanted = "a list of messages with role and content"
            problem = f"a chat ({FIELD}.messagesColumn) is {wanted}: {chat!r:.120}"
            raise invalid(where, f"{problem}. Convert any other form in {FIELD}.transform")
        return [], checked(where, "chat", messages, self.placer)


def _as_messages(value: Prompt, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _split(where: str, chat: Messages, given: int) -> tuple[Messages, Messages]:
    """The messages before the first trained turn, and those from there to the last.

    The first `given` are a prompt. A chat's first message always is, since no policy speaks first.
    """
    trained = [at for at in range(max(given, 1), len(chat)) if is_trained(chat[at])]
    field = f"{FIELD}.{'completionColumn' if given else 'messagesColumn'}"
    if not trained:
        roles = ", ".join(f"{message['role']!r:.40}" for message in chat[given:][:10])
        problem = "there is no message of the role 'assistant' to train on"
        raise invalid(where, f"{problem} ({field}). The roles are {roles}")
    for at in trained:
        message, which = chat[at], f"message {at - given + 1} ({field})"
        if image_parts([message]):
            raise invalid(where, f"{which} has a picture, which the assistant cannot write")
        if _is_empty(message):
            raise invalid(where, f"{which} is empty; drop such rows in {FIELD}.transform")
    return chat[: trained[0]], chat[trained[0] : trained[-1] + 1]


def _is_empty(message: dict[str, Any]) -> bool:
    """Whether it has neither a tool call nor text. Reasoning alone is no answer."""
    parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
    said = any(str(part["text"] if is_text(part) else part).strip() for part in parts)
    return not (said or message.get("tool_calls") or message.get("function_call"))


def _tools(where: str, value: Any) -> list[dict[str, Any]] | None:
    if value is None:
        return None
    if (tools := _objects(value)) is None:
        wanted = "a list of JSON schemas, or such a list as JSON text"
        raise invalid(where, f"the tools ({FIELD}.toolsColumn) must be {wanted}: {value!r:.120}")
    # Arrow gives each tool the parameters of all the others, as nulls.
    padded = _without_nulls(tools, keep=MAY_BE_NULL) != tools
    return (_without_nulls(tools) if padded else tools) or None


def _objects(value: Any) -> list[dict[str, Any]] | None:
    """A list of objects, where the list or each object may be JSON text. None if it is not one."""

    def parsed(item: Any) -> Any:
        return json.loads(item) if isinstance(item, str) else item

    try:
        items = [] if (value := parsed(value)) is None else value
        items = list(map(parsed, items)) if isinstance(items, list | tuple) else [items]
    except ValueError:
        return None
    return items if all(isinstance(item, dict) for item in items) else None


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        kept = ((key, one) for key, one in value.items() if one is not None or key in keep)
        return {key: _without_nulls(one, keep) for key, one in kept}
    return [_without_nulls(one, keep) for one in value] if isinstance(value, list) else value
