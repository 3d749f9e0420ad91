"""Chat Completions."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from rljob.task.agents.apis.base import (
    MODEL,
    ApiAnswer,
    ApiChoice,
    Call,
    Count,
    Json,
    Refused,
    StreamOptions,
    chunks,
    new_id,
    stop_strings,
)
from rljob.task.data.rows import Messages
from rljob.task.text.messages import Message, with_tool_names

TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image_url", "input_image")
Content = str | list[Json] | None


class Function(msgspec.Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(msgspec.Struct):
    function: Function
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: Content = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatBody(msgspec.Struct):
    messages: Annotated[list[ChatMessage], msgspec.Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    n: Count | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    functions: Any = None

    def call(self) -> Call:
        if self.functions:
            raise Refused("`functions` is not supported: use `tools`")
        for tool in self.tools or ():
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise Refused(f"only functions can be tools, and {tool!r:.200} is not one")
        constraints = {
            "a tool_choice": self.tool_choice not in (None, "auto", "none"),
            "one tool call at a time": self.parallel_tool_calls is False,
            "a response format": (self.response_format or {}).get("type", "text") != "text",
        }
        return Call(
            _messages(self.messages),
            self.tools or None,
            self.tool_choice != "none",
            self.n or 1,
            self.max_completion_tokens or self.max_tokens,
            stop_strings(self.stop),
            next(filter(constraints.get, constraints), None),
        )

    def whole(self, answer: ApiAnswer) -> Json:
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": MODEL,
            "choices": [_choice(index, one) for index, one in enumerate(answer.choices)],
            "usage": answer.usage,
        }

    def events(self, answer: ApiAnswer) -> Iterator[bytes]:
        whole: Json = self.whole(answer) | {"object": "chat.completion.chunk"}
        parts: list[Json] = []
        for choice in whole["choices"]:
            delta = choice.pop("message")
            if made := delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(made)]
            parts += [choice | {"delta": delta, "finish_reason": None}, choice | {"delta": {}}]
        return chunks(whole, parts, self.stream_options)


def _choice(index: int, choice: ApiChoice) -> Json:
    message = dict(choice.message)
    if thought := message.get("reasoning_content"):
        message["reasoning"] = thought  # clients know it by either name
    finish = "length" if choice.cut_off else "stop"
    if message.get("tool_calls") and not choice.cut_off:
        finish, message["content"] = "tool_calls", message["content"] or None
    return {"index": index, "message": message, "finish_reason": finish, "logprobs": None}


def _messages(given: list[ChatMessage]) -> Messages:
    """The messages as chat templates take them. Some of those need a tool's name in its reply."""
    messages: Messages = []
    for one in given:
        role = "system" if one.role == "developer" else one.role
        message: Message = {"role": role, "content": _content(one.content)}
        if thought := one.reasoning_content or one.reasoning:
            message["reasoning_content"] = thought
        if one.tool_calls:
            message["tool_calls"] = list(map(_tool_call, one.tool_calls))
        if one.tool_call_id:
            message["tool_call_id"] = one.tool_call_id
        if one.name:
            message["name"] = one.name
        messages.append(message)
    return with_tool_names(messages)


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _content(content: Content) -> str | list[Json]:
    """Text, with a line for each part as in vLLM, or parts if there is a picture among them."""
    if not isinstance(content, list):
        return content or ""
    parts = list(map(_part, content))
    if any(part["type"] == "image" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _part(part: Json) -> Json:
    kind = part.get("type")
    if kind in TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind not in IMAGE_PARTS:
        raise Refused(f"content has a part of type {kind}; only text and pictures are supported")
    url = part.get("image_url")
    url = url.get("url") if isinstance(url, dict) else url
    # Any other would let a sandbox have the trainer read files and addresses for it.
    if not (isinstance(url, str) and url.startswith("data:")):
        raise Refused("a picture must come as a data URL")
    return {"type": "image", "image": url}
