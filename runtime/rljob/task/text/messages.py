"""Chat messages, and the other ways to write the same ones that some templates need."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeGuard

from rljob.task.data.parts import image_parts, is_bare_text, is_image, is_text
from rljob.task.data.rows import Messages

Message = dict[str, Any]

MEDIA = ("image", "audio", "video", "file")


def is_parts(content: Any) -> TypeGuard[list[Any]]:
    """Whether this is a list of content parts, as in OpenAI's API, and not a list of data."""
    return isinstance(content, list) and any(is_text(part) or _is_media(part) for part in content)


def is_only_parts(content: Any) -> bool:
    """The same for a tool's result, which is data if anything in it is more than a part."""

    def is_bare(part: Any) -> bool:
        if is_text(part):
            return is_bare_text(part)
        return _is_media(part) and (part["type"] != "file" or "file" in part)

    return is_parts(content) and all(map(is_bare, content))


def _is_media(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    if is_image(part):
        return True
    # A search result may be of type "file" too, but has no key of that name.
    named = part.keys() <= {"type", "text", "url", "path", "source"} or kind in part
    return kind.removeprefix("input_").removesuffix("_url") in MEDIA and named


def texts(content: Any) -> list[str]:
    """The pieces of text in a message's content. Data has none."""
    if is_parts(content):
        return [part["text"] for part in content if is_text(part)]
    return [content] if isinstance(content, str) else []


def text_of(content: Any) -> str:
    """A message's content as one text. Parts get a line each, as they do in vLLM."""
    if content is None or isinstance(content, str) or is_parts(content):
        return "\n".join(texts(content))
    return json.dumps(content, ensure_ascii=False, default=str)


def raw_text(content: Any) -> str:
    """The same for a prompt that is not a chat, and so has no place for a picture."""
    if image_parts([{"content": content}]):
        raise ValueError("a picture needs dataset.format: Chat")
    return text_of(content)


def whole_text(message: Message) -> str:
    """A message's text, after any thinking that was parsed out of it."""
    thought, said = message.get("reasoning_content"), text_of(message.get("content"))
    return f"<think>\n{thought}\n</think>\n\n{said}" if thought else said


def characters(value: Any) -> int:
    """The length of all the text in a prompt."""
    return sum(len(leaf) if isinstance(leaf, str) else 1 for leaf in leaves(value))


def leaves(value: Any) -> Iterator[Any]:
    """The values within lists and maps, at any depth."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        else:
            yield item


def calls(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def standard(message: Message) -> Message:
    """The message in the form that most templates take. A ValueError says what to mend."""
    content = message.get("content")
    if message["role"] == "tool" and is_parts(content) and not is_only_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif is_parts(content):
        content = [_standard_part(part) for part in content]
    elif content == [] and message["role"] != "tool":
        content = ""
    elif not isinstance(content, dict | list):
        content = text_of(content)
    made = message.get("tool_calls") or message.get("function_call")  # as OpenAI once named it
    message = {key: value for key, value in message.items() if key != "function_call"}
    if isinstance(made, str):
        made = _from_json(made, list, "tool_calls")
    if not made:
        return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}
    made = made if isinstance(made, list | tuple) else [made]
    return message | {"content": content, "tool_calls": list(map(_standard_call, made))}


def _standard_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str) or is_text(part):
        return {"type": "text", "text": part if isinstance(part, str) else part["text"]}
    if is_image(part):
        return {"type": "image"}
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind != "thinking":
        raise ValueError(f"has a part of type {kind}, but only text and pictures are supported")
    return dict(part)


def _standard_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        wanted = '{"function": {"name": ..., "arguments": {...}}}'
        raise ValueError(f"has the tool call {call!r:.80}; write it as {wanted}")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if not isinstance(arguments, dict):
        arguments = _from_json(arguments, dict, f"the arguments of {function['name']}")
    given = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return given | {"type": "function", "function": function}


def _from_json(text: Any, kind: type, what: str) -> Any:
    try:
        if isinstance(value := json.loads(text), kind):
            return value
    except (TypeError, ValueError, RecursionError):
        pass
    wanted = "object" if kind is dict else "list"
    raise ValueError(f"has {text!r:.80} as {what}; write a JSON {wanted} there")


def with_tool_names(messages: Messages) -> Messages:
    """Give each tool's reply the name of its call, found by id or else by order."""
    unanswered: list[dict[str, Any]] = []
    result = []
    for message in messages:
        if made := calls(message):
            unanswered = list(made)
        elif message["role"] == "tool" and unanswered:
            given = message.get("tool_call_id")
            call = next((one for one in unanswered if one.get("id") == given), unanswered[0])
            unanswered.remove(call)
            message = message | {"name": message.get("name") or call["function"]["name"]}
        result.append(message)
    return result


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def content_as_text(messages: Messages) -> Messages:
    return [m if image_parts([m]) else m | {"content": text_of(m["content"])} for m in messages]


def content_as_parts(messages: Messages) -> Messages:
    return [message | {"content": _as_parts(message)} for message in messages]


def _as_parts(message: Message) -> list[Any]:
    content = message["content"]
    return content if image_parts([message]) else [{"type": "text", "text": text_of(content)}]


def arguments_as_text(messages: Messages) -> Messages:
    def written(message: Message) -> Message:
        made = [with_arguments(c, text_of(c["function"]["arguments"])) for c in calls(message)]
        return message | {"tool_calls": made} if made else message

    return list(map(written, messages))


def numbered_calls(messages: Messages) -> Messages:
    """Give each tool call and its reply an id, of the nine characters that Mistral demands."""
    ids = (f"call{number:05}" for number in count())
    unanswered: dict[Any, str] = {}
    result = []
    for message in messages:
        if made := calls(message):
            fresh = [call | {"id": next(ids)} for call in made]
            unanswered = {str(c.get("id", i)): fresh[i]["id"] for i, c in enumerate(made)}
            message = message | {"tool_calls": fresh}
        elif message["role"] == "tool" and unanswered:
            given = str(message.get("tool_call_id"))
            answered = given if given in unanswered else next(iter(unanswered))
            message = message | {"tool_call_id": unanswered.pop(answered)}
        result.append(message)
    return result


def text_before_calls(messages: Messages) -> Messages:
    """Give the text that comes with tool calls a message of its own."""

    def split(message: Message) -> Iterator[Message]:
        if calls(message) and message["content"]:
            yield {"role": message["role"], "content": message["content"]}
            message = message | {"content": ""}
        yield message

    return [one for message in messages for one in split(message)]


def calls_as_text(messages: Messages) -> Messages:
    """Write tool calls into their message's text, as the `hermes` parser reads them."""

    def written(message: Message) -> Message:
        made = (f"<tool_call>\n{text_of(c['function'])}\n</tool_call>" for c in calls(message))
        lines = filter(None, [text_of(message["content"]), *made])
        return {"role": message["role"], "content": "\n".join(lines)}

    return [written(message) if calls(message) else message for message in messages]


def system_as_user(messages: Messages) -> Messages:
    return _as_user(messages, "system")


def tool_as_user(messages: Messages) -> Messages:
    return _as_user(messages, "tool")


def _as_user(messages: Messages, role: str) -> Messages:
    """Give one role's messages to the user, and join the user's, as roles may have to alternate."""
    if all(message["role"] != role for message in messages):
        return messages
    result: Messages = []
    for message in messages:
        if message["role"] in (role, "user"):
            before = [result.pop()] if result and result[-1]["role"] == "user" else []
            message = {"role": "user", "content": _joined([*before, message])}
        result.append(message)
    return result


def _joined(messages: Messages) -> str | list[Any]:
    if not image_parts(messages):
        return "\n\n".join(text_of(message["content"]) for message in messages)
    gap = {"type": "text", "text": "\n\n"}
    return [part for message in messages for part in (gap, *_as_parts(message))][1:]
