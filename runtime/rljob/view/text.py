"""Values as people read them. What a model, a dataset or a log says is never trusted."""

import json

from rljob.core.text import plain


def conversation(value: object) -> str:
    """Format a prompt or a completion, which is either text or chat messages."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return plain("\n".join(map(_message, value)))
    return plain(_text(value))


def _message(message: dict[str, object]) -> str:
    parts = [_text(value) for key, value in message.items() if key != "role" and value]
    return " ".join([f"{message.get('role', '')}:", *parts])


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
