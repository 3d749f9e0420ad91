"""Finds what a chat template has left out of the text that it rendered."""

import re
from typing import Any

from rljob.task.data.parts import image_parts
from rljob.task.data.rows import Messages
from rljob.task.text import messages as forms
from rljob.task.text.messages import Message, calls, is_parts, leaves, texts

LEAK = "RLJobLeak7f3a"
"""Shows only if a template prints a list of parts, and not the text in them."""
PRINTED = "the text of content parts"
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
SWITCH = re.compile(r"/(no_?)?think\b")
"""Some templates take these words as settings, and remove them."""


def with_marks(message: Message, number: int, marks: dict[str, str]) -> Message:
    """The message with a mark for each thing that it says. `marks` learns what they stand for."""

    def mark(what: str) -> str:
        marks[new := f"RLJobMark{len(marks)}x"] = _named(what, number, message)
        return new

    def marked_part(part: dict[str, Any]) -> dict[str, Any]:
        says = part["type"] == "text" and part["text"].strip()
        return part | ({"text": mark("the text")} if says else {})

    content = message["content"]
    if is_parts(content):
        content = list(map(marked_part, content))
    elif isinstance(content, dict):
        content = content | {"mark": mark("the content")}
    elif isinstance(content, list):
        content = [*content, mark("the content")]
    elif content.strip():
        content = mark("the text")
    made = [forms.with_arguments(call, {"mark": mark("a tool call")}) for call in calls(message)]
    return message | {"content": content} | ({"tool_calls": made} if made else {})


def with_leaks(messages: Messages) -> Messages:
    return [
        m | {"content": [part | {LEAK: LEAK} for part in m["content"]]}
        if is_parts(m["content"])
        else m
        for m in messages
    ]


def _named(what: str, number: int, message: Message) -> str:
    return f"{what} of message {number}, whose role is {message['role']!r:.40}"


def lost_mark(marks: dict[str, str], text: str) -> str:
    if LEAK in text:
        return PRINTED
    return next((what for mark, what in marks.items() if mark not in text), "")


def image_mark(messages: Messages) -> str:
    return next((part["expansion"].mark for part in image_parts(messages)), "")


def lost_image(messages: Messages, mark: str, text: str) -> str:
    return "a picture" if text.count(mark) < len(image_parts(messages)) else ""


def lost_text(messages: Messages, text: str) -> str:
    """What a template has cut short. It may drop the assistant's earlier thinking by design."""
    for number, message in enumerate(messages, 1):
        content = message["content"]
        data = [call["function"]["arguments"] for call in calls(message)]
        data += [] if isinstance(content, str) or is_parts(content) else [content]
        if not all(has_words(leaf, text) for leaf in leaves(data) if isinstance(leaf, str)):
            return _named("part of the data", number, message)
        for said in texts(content):
            if message["role"] == "assistant":
                said = TAG.split(said)[-1]
            if said.strip() not in text and not has_words(said, text):
                return _named("part of the text", number, message)
    return ""


def has_words(said: str, text: str) -> bool:
    """Whether the words come in order, however a template spaces or quotes them."""
    at = 0
    for word in re.finditer(r"\w+", SWITCH.sub(" ", said)):
        if (at := text.find(word[0], at)) < 0:
            return False
        at += len(word[0])
    return True
