"""Samples as the page's script reads them. Every text in them is safe to show."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rljob.core.text import clip, plain
from rljob.store.samples import SavedSample

T = TypeVar("T")
CHARACTERS_PER_ITEM = 25
"""Under a limit on texts, there is one on messages and their parts too."""
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
"""A data URL that can hold nothing but a JPEG."""
NOT_CONTENT = ("role", "name", "branch", "tool_call_id")
Part = tuple[str, str]
"""A kind, which is `text`, `reasoning`, `call` or `picture`, and its text or data URL."""


class SampleWriter:
    """Writes samples whole, or with no text longer than `limit`."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit

    def group(self, samples: list[SavedSample]) -> list[dict[str, Any]]:
        """Only the first has its prompt, and those whose prompt is another."""
        first = samples[0]
        return [
            self._sample(one)
            | (
                {"prompt": self._exchange(one.prompt)}
                if one is first or one.prompt != first.prompt
                else {}
            )
            for one in samples
        ]

    def _sample(self, sample: SavedSample) -> dict[str, Any]:
        fields = {
            "reward": sample.reward,
            "rewards": {plain(name): value for name, value in sample.rewards.items()},
            "advantage": sample.advantage,
            "length": sample.length,
            "truncated": sample.truncated or None,
            "completion": self._exchange(sample.completion),
            "answer": None if sample.answer is None else self._text(sample.answer),
            "error": sample.error and self._text(sample.error),
            "lastWords": self._text(sample.last_words) or None,
            "extra": {plain(name): self._text(value) for name, value in sample.extra.items()},
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _exchange(self, said: object) -> list[dict[str, Any]]:
        """A prompt or a completion, which is either text or chat messages."""
        if not (isinstance(said, list) and all(isinstance(item, dict) for item in said)):
            said = [{"content": said}]
        messages = self._few(said, lambda gap: {"content": gap})
        return [
            {
                "speaker": self._speaker(message),
                "parts": self._few(list(self._parts(message)), lambda gap: ("text", gap)),
            }
            for message in messages
        ]

    def _speaker(self, message: dict[str, Any]) -> str:
        name = f" ({message['name']})" if message.get("name") else ""
        branch = f", branch {message['branch']}" if message.get("branch") else ""
        return self._text(f"{message.get('role', '')}{name}{branch}")

    def _parts(self, message: dict[str, Any]) -> Iterator[Part]:
        if thought := message.get("reasoning_content"):
            yield "reasoning", self._text(thought).strip()
        for key, value in message.items():
            if key in (*NOT_CONTENT, "reasoning_content") or value in (None, "", []):
                continue
            if key == "tool_calls" and isinstance(value, list):
                yield from (("call", self._text(_call(one))) for one in value)
            elif key == "content":
                yield from map(self._content, value if isinstance(value, list) else [value])
            else:
                yield "text", self._text({key: value})

    def _content(self, part: object) -> Part:
        match part:
            case {"type": "text", "text": text}:
                return "text", self._text(text)
            case {"type": "image", "thumbnail": str(url)} if THUMBNAIL.fullmatch(url):
                if self._limit is None or len(url) <= 2 * self._limit:
                    return "picture", url
                return "text", "[picture]"
            case {"type": "image"}:
                return "text", "[picture]"
        return "text", self._text(part)

    def _text(self, value: object) -> str:
        text = _as_text(value)
        return plain(clip(text, self._limit) if self._limit else text)

    def _few(self, items: list[T], gap: Callable[[str], T]) -> list[T]:
        """Leave out the middle of too long a list."""
        half = (self._limit or 0) // CHARACTERS_PER_ITEM // 2
        if not half or len(items) <= 2 * half:
            return items
        return [*items[:half], gap(f"[{len(items) - 2 * half} left out]"), *items[-half:]]


def _call(call: object) -> object:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            return f"{name}({_as_text(arguments)})"
    return call


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
