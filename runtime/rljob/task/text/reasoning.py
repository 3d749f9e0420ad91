"""An assistant's reasoning, in each of the places where a message may have it."""

from typing import Any

from rljob.task.text.messages import Message, text_of

THINK, THOUGHT = "<think>", "</think>"
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Where datasets and templates have a message's reasoning."""


def split_thinking(text: str) -> tuple[str | None, str]:
    """A turn's thinking, which may have been cut off, and the rest of its text."""
    thought, end, said = text.partition("</think>")
    before, start, thought = thought.partition("<think>")
    if not start:
        return (before.strip(), said.lstrip()) if end else (None, text)
    return thought.strip(), before + said.lstrip()


def thought_of(message: Message) -> str:
    """A message's reasoning: under one of the usual keys, or in parts of the type `thinking`."""
    content = message["content"] if isinstance(message["content"], list) else []
    parts = (part.get("thinking") or part.get("text") for part in filter(_is_thought, content))
    keyed = next(filter(None, map(message.get, THOUGHT_KEYS)), None)
    return (text_of(keyed) or "\n".join(map(text_of, parts))).strip()


def without_thought(message: Message) -> Message:
    """The message with no reasoning, and the rest of its content as one text."""
    if isinstance(content := message["content"], list):
        content = [part for part in content if not _is_thought(part)] or ""
    kept = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    return kept | {"content": text_of(content)}


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"
