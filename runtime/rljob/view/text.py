"""Values as people read them. What a model, a dataset or a log says is never trusted."""

import json
from collections.abc import Mapping

from rljob.core.text import plain

LABELS = ("role", "name", "branch", "tool_call_id", "reasoning_content")


def conversation(value: object) -> str:
    """Format a prompt or a completion, which is either text or chat messages."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return plain("\n".join(map(_message, value)))
    return plain(_text(value))


def _message(message: dict[str, object]) -> str:
    parts = [_text(value) for key, value in message.items() if key not in LABELS and value]
    if thought := message.get("reasoning_content"):
        parts = [f"<think>{_text(thought).strip()}</think>", *filter(None, map(str.strip, parts))]
    name = f" ({message['name']})" if message.get("name") else ""
    branch = f"[branch {message['branch']}] " if message.get("branch") else ""
    return " ".join([f"{branch}{message.get('role', '')}{name}:", *parts])


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image"


def _part(part: object) -> str:
    if isinstance(part, dict) and part.get("type") == "text":
        return _text(part.get("text"))
    return "[picture]" if _is_image(part) else _text(part)


def _text(value: object) -> str:
    if isinstance(value, list) and any(map(_is_image, value)):
        return " ".join(map(_part, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def estimate(value: float | None, error: float | None) -> str:
    """A figure, with its standard error if that is known."""
    return number(value) if error is None else f"{number(value)} ± {number(float(f'{error:.2g}'))}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{number(100 * share)}%"


def describe_rewards(rewards: Mapping[str, float]) -> str:
    """A sample's rewards and figures. An agent's come last, and only if they are not zero."""
    counts = {name: value for name, value in rewards.items() if name.startswith("agent/")}
    shown = [item for item in rewards.items() if item[0] not in counts]
    shown += [item for item in counts.items() if item[1]]
    return ", ".join(f"{name} {number(value)}" for name, value in shown)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
