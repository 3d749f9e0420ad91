"""The Responses API, without state: text, reasoning and function calls. It is read as a chat."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from rljob.task.agents.apis.base import MODEL, ApiAnswer, Call, Count, Json, Refused, event, new_id
from rljob.task.agents.apis.chat import ChatBody, ChatMessage, Content, Function, ToolCall
from rljob.task.text.messages import Message, calls

FUNCTION_FIELDS = ("name", "description", "parameters")


class Item(msgspec.Struct):
    type: str = "message"
    role: str = "user"
    content: Content = None
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: Content = None


class TextOptions(msgspec.Struct):
    format: Json | None = None


class ResponseBody(msgspec.Struct):
    input: str | list[Item]
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    max_output_tokens: Count | None = None
    stream: bool | None = None
    previous_response_id: Any = None
    conversation: Any = None

    def call(self) -> Call:
        if self.previous_response_id or self.conversation:
            raise Refused("no response is stored here: send the whole conversation as `input`")
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        if not items:
            raise Refused("`input` is empty")
        system = [ChatMessage("system", self.instructions)] if self.instructions else []
        return ChatBody(
            system + _messages(items),
            list(map(_tool, self.tools or ())),
            self.tool_choice,
            self.parallel_tool_calls,
            self.text.format if self.text else None,
            max_tokens=self.max_output_tokens,
        ).call()

    def whole(self, answer: ApiAnswer) -> Json:
        (choice,) = answer.choices
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "incomplete" if choice.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if choice.cut_off else None,
            "error": None,
            "output": list(_output(choice.message)),
            "instructions": self.instructions,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": True,
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.usage["total_tokens"],
            },
        }

    def events(self, answer: ApiAnswer) -> Iterator[bytes]:
        for number, (name, data) in enumerate(_events(self.whole(answer))):
            kind = f"response.{name}"
            yield event({"type": kind, "sequence_number": number} | data, kind)


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool  # which the chat refuses
    function = {name: tool[name] for name in FUNCTION_FIELDS if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _messages(items: list[Item]) -> list[ChatMessage]:
    """The items as messages. A turn's reasoning, text and calls, in that order, make one."""
    messages: list[ChatMessage] = []
    for item in items:
        turn = messages[-1] if messages and messages[-1].role == "assistant" else None
        if item.type == "reasoning":
            parts = item.content if isinstance(item.content, list) else []
            thought = "".join(str(part.get("text", "")) for part in parts)
            messages.append(ChatMessage("assistant", reasoning=thought))
        elif item.type == "function_call":
            if not turn:
                messages.append(turn := ChatMessage("assistant"))
            call = ToolCall(Function(item.name, item.arguments), item.call_id)
            turn.tool_calls = [*(turn.tool_calls or ()), call]
        elif item.type == "function_call_output":
            messages.append(ChatMessage("tool", item.output, tool_call_id=item.call_id))
        elif item.type != "message":
            raise Refused(f"`input` has an item of type {item.type}, which is not supported")
        elif turn and item.role == "assistant" and turn.content is None:
            turn.content = item.content
        else:
            messages.append(ChatMessage(item.role, item.content))
    return messages


def _output(message: Message) -> Iterator[Json]:
    done = {"status": "completed"}
    if thought := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": thought}]
        yield {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": content}
    if message["content"] or not calls(message):
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        said = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": [text]}
        yield said | done
    for call in calls(message):
        made = {"id": new_id("fc_"), "type": "function_call", "call_id": call["id"]}
        yield made | call["function"] | done


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | whole
        for part in item.get("content", ()):
            at = place | {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", at | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
