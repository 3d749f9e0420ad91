"""Completions: text in, text out."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from rljob.task.agents.apis.base import (
    MODEL,
    ApiAnswer,
    Call,
    Count,
    Json,
    Refused,
    StreamOptions,
    chunks,
    new_id,
    stop_strings,
)


class CompletionBody(msgspec.Struct):
    prompt: str | list[Any]
    n: Count | None = None
    max_tokens: Count | None = None
    stop: str | list[str] | None = None
    echo: bool | None = None
    suffix: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def call(self) -> Call:
        if self.echo or self.suffix:
            raise Refused("`echo` and `suffix` are not supported")
        match self.prompt:
            case str(text) | [str(text)]:
                stop = stop_strings(self.stop)
                return Call(text, n=self.n or 1, max_tokens=self.max_tokens, stop=stop)
        raise Refused("the prompt must be one text")

    def whole(self, answer: ApiAnswer) -> Json:
        choices = [
            {
                "index": index,
                "text": choice.message["content"],
                "finish_reason": "length" if choice.cut_off else "stop",
                "logprobs": None,
            }
            for index, choice in enumerate(answer.choices)
        ]
        return {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
            "model": MODEL,
            "choices": choices,
            "usage": answer.usage,
        }

    def events(self, answer: ApiAnswer) -> Iterator[bytes]:
        whole = self.whole(answer)
        return chunks(whole, whole["choices"], self.stream_options)
