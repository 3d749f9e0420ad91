"""The request and the answer of vLLM's route that parses sampled tokens into a message."""

from typing import Any

import msgspec

from rljob.core.types import Transition

PROMPT_TAIL = 32
"""The parsers read the prompt's end, to see whether the template has opened the reasoning."""


def request(
    turn: Transition,
    tools: list[dict[str, Any]] | None,
    stop: tuple[str, ...],
    template_args: dict[str, Any],
) -> dict[str, Any]:
    choice = {"index": 0, "token_ids": turn.tokens.tolist(), "finish_reason": turn.finish}
    chat = {
        "messages": [{"role": "user", "content": ""}],  # required, and not read
        "stop": stop,
        "chat_template_kwargs": template_args,
    }
    return {
        "generate_response": {"choices": [choice]},
        "prompt_token_ids": turn.prompt[-PROMPT_TAIL:].tolist(),
        "chat_request": chat | ({"tools": tools, "tool_choice": "auto"} if tools else {}),
    }


def message(body: bytes) -> dict[str, Any]:
    parsed = msgspec.json.decode(body)["choices"][0]["message"]
    parts = {"reasoning_content": parsed.get("reasoning"), "tool_calls": parsed.get("tool_calls")}
    present = {name: part for name, part in parts.items() if part}
    return {"role": "assistant", "content": parsed.get("content") or ""} | present
