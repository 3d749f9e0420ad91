"""A call of the model and its answer, whichever API they travel in."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import msgspec

from rljob.task.data.rows import Messages
from rljob.task.text.messages import Message
from rljob.task.text.template import ToolSchemas

MODEL = "policy"
"""The name that agents are given. Any other means the same model."""
MOST_STOP_STRINGS = 16
Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]


class Refused(Exception):
    """A call that is answered with 400, which no SDK tries again."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Call:
    prompt: Messages | str
    tools: ToolSchemas = None
    may_call_tools: bool = True
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignored: str | None = None
    """A field that asks for constrained sampling, whose tokens would not be the policy's."""


@dataclass(frozen=True)
class ApiChoice:
    message: Message
    """With `content`, and any `reasoning_content` and `tool_calls`."""
    tokens: int
    cut_off: bool


@dataclass(frozen=True)
class ApiAnswer:
    choices: list[ApiChoice]
    prompt_tokens: int

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def usage(self) -> Json:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}


class Body(Protocol):
    """A request in one of the APIs, which knows how to be answered."""

    @property
    def stream(self) -> bool | None: ...

    def call(self) -> Call: ...

    def whole(self, answer: ApiAnswer) -> Json: ...

    def events(self, answer: ApiAnswer) -> Iterator[bytes]:
        """The same answer as server-sent events."""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def event(data: Json, name: str = "") -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + msgspec.json.encode(data) + b"\n\n"


def chunks(whole: Json, choices: list[Json], options: StreamOptions | None) -> Iterator[bytes]:
    """A completion as a stream, with a chunk for each of `choices`."""
    bare: Json = whole | {"choices": [], "usage": None}
    for choice in choices:
        yield event(bare | {"choices": [choice]})
    if options and options.include_usage:
        yield event(bare | {"usage": whole["usage"]})
    yield b"data: [DONE]\n\n"


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    strings = tuple(filter(None, [stop] if isinstance(stop, str) else stop or ()))
    if len(strings) > MOST_STOP_STRINGS:
        raise Refused(f"a call may have at most {MOST_STOP_STRINGS} stop strings")
    return strings
