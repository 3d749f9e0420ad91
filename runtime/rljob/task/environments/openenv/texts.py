"""Turns the policy's text into OpenEnv's actions, and observations into text."""

import json
from typing import Any

from rljob.task.environments.openenv.protocol import InvalidMessage

METADATA = "metadata"
"""A field of every action and observation, which is meant for programs."""
SCALARS = ("string", "integer", "number", "boolean")


class ActionFormat:
    """How the policy writes an action: as the value of its only field, or else as JSON."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.fields = _without_metadata(schema.get("properties", {}))
        self._schema = schema | {"properties": self.fields}
        plain = [name for name, field in self.fields.items() if _is_free_value(field)]
        self._only = plain[0] if plain and len(self.fields) == 1 else None

    @property
    def instruction(self) -> str:
        """What the first prompt must say of it."""
        if self._only:
            return ""
        schema = json.dumps(self._schema, ensure_ascii=False)
        return f"Answer with a JSON object that follows this schema: {schema}"

    def read(self, text: str) -> dict[str, Any]:
        if self._only:
            return {self._only: text.strip()}  # the server converts it to the field's type
        return _without_metadata(_last_object(text))


def observation_text(observation: dict[str, Any]) -> str:
    """A line for each field that has a value, or just the value of an only field.

    Metadata may give the answer away, so it is shown only if there is no other field.
    """
    fields = _without_metadata(observation) or observation.get(METADATA) or {}
    if len(fields) == 1:
        return _text(*fields.values())
    return "\n".join(f"{name}: {text}" for name, value in fields.items() if (text := _text(value)))


def tool_text(observation: dict[str, Any]) -> str:
    """What a tool returned. FastMCP gives it in several forms, of which `content` is for models."""
    if "result" not in observation:
        return observation_text(observation)
    result = observation["result"]
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        texts = [part["text"] for part in parts if isinstance(part, dict) and "text" in part]
        return "\n".join(map(_text, texts))
    return _text(result)


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != METADATA}


def _is_free_value(field: dict[str, Any]) -> bool:
    """Whether a field is a text or a number, and not one of some choices that must be shown."""
    return field.get("type") in SCALARS and "enum" not in field


def _last_object(text: str) -> dict[str, Any]:
    """The last JSON object in a text, which may have words or a code fence around it."""
    found: dict[str, Any] | None = None
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
    if found is None:
        raise InvalidMessage("it holds no JSON object")
    return found
