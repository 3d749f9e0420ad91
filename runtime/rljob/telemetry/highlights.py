"""A few samples of each step, small enough to keep for every run."""

from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from rljob.core.types import Batch
from rljob.telemetry import records

EACH_END = 3
TEXT_CHARACTERS = 4000
CHARACTERS_PER_ITEM = 16
THUMBNAILS = 4
"""In a prompt, and in a completion."""
_reward = itemgetter("reward")


def extremes(batch: Batch) -> bytes:
    """The best and the worst samples, each of another prompt, and one whose reward failed.

    The datasets of a mix share the room, as their rewards cannot be compared. Where only a teacher
    scores, any few samples stand in.
    """
    groups = [records.samples(batch, one) for one in batch.groups]
    datasets = defaultdict(list)
    for group in groups:
        datasets[group[0].get("dataset")].append(group)
    ends, unranked = [], []
    for own in datasets.values():
        count = max(1, EACH_END // len(datasets))
        ends += (found := _ends(own, count))
        unranked += [] if found else [group[0] for group in own if not group[0]["error"]][:count]
    failed = [one for group in groups for one in group if one["error"]][:1]
    return b"".join(
        records.line({key: _fit(value) for key, value in one.items()})
        for one in (*sorted(ends, key=_reward, reverse=True), *unranked, *failed)
    )


def _ends(groups: list[list[dict[str, Any]]], count: int) -> list[dict[str, Any]]:
    scored = [[one for one in group if one["reward"] is not None] for group in groups]
    ranked = [sorted(group, key=_reward) for group in scored if len(group) > 1]
    best = sorted((group[-1] for group in ranked), key=_reward)[-count:]
    worst = sorted((group[0] for group in ranked), key=_reward)[:count]
    return [*best, *worst]


def _fit(value: Any) -> Any:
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
