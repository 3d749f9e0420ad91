"""Shortens a sample's parts to a size that can be kept for every run."""

from collections.abc import Mapping
from typing import Any

TEXT_CHARACTERS = 4000
CHARACTERS_PER_ITEM = 16
THUMBNAILS = 4
"""In a prompt, and in a completion."""


def shortened(value: Any) -> Any:
    """Text or chat messages, with the middle of the longest texts cut out."""
    limit = TEXT_CHARACTERS
    while len(str(_cut(value, limit, []))) > 2 * TEXT_CHARACTERS and limit > CHARACTERS_PER_ITEM:
        limit //= 2
    return _cut(value, limit, [*range(THUMBNAILS)])


def _cut(value: Any, limit: int, places: list[int]) -> Any:
    """`places` has an item for each thumbnail that may yet stay. Cutting would spoil one."""
    items = max(2, limit // CHARACTERS_PER_ITEM)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        if value.get("type") == "image" and value.keys() == {"type", "sha256", "thumbnail"}:
            if not places:
                return {"type": "image"}
            places.pop()
            return value
        keys = list(value)[:items]
        return {_cut(str(key), limit, places): _cut(value[key], limit, places) for key in keys}
    if isinstance(value, list | tuple):
        kept = value if len(value) <= items else [*value[: items // 2], *value[-(items // 2) :]]
        return [_cut(item, limit, places) for item in kept]
    if len(text := str(value)) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"
