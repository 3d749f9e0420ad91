"""A few samples of each step, small enough to keep for every run."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

from rljob.telemetry import records
from rljob.telemetry.excerpts import shortened

EACH_END = 3
GROUPS_BYTES = 1 << 20
_reward = itemgetter("reward")
Groups = list[list[dict[str, Any]]]
"""The samples of a step, as `records.samples` gives them."""


def extremes(groups: Groups) -> bytes:
    """The best and the worst samples, each of another prompt, and one whose reward failed.

    The datasets of a mix share the room, as their rewards cannot be compared. Where only a teacher
    scores, any few samples stand in.
    """
    datasets = defaultdict(list)
    for group in groups:
        datasets[group[0].get("dataset")].append(group)
    ends, unranked = [], []
    for own in datasets.values():
        count = max(1, EACH_END // len(datasets))
        ends += (found := _ends(own, count))
        unranked += [] if found else [group[0] for group in own if not group[0]["error"]][:count]
    failed = [one for group in groups for one in group if one["error"]][:1]
    return _short_lines([*sorted(ends, key=_reward, reverse=True), *unranked, *failed])


def whole_groups(groups: Groups) -> bytes:
    """The groups with the worst sample, the best and one that failed, and the first drawn.

    Where they do not fit in `GROUPS_BYTES`, their texts are shortened, and then some are left out.
    """
    samples = [(one, group) for group in groups for one in group]
    ranked = sorted((pair for pair in samples if pair[0]["reward"] is not None), key=_by_reward)
    failed = [pair for pair in samples if pair[0]["error"]]
    chosen = [group for _, group in (*ranked[:1], *ranked[-1:], *failed[:1], *samples[:1])]
    text = b""
    for group in {id(group): group for group in chosen}.values():
        room = GROUPS_BYTES - len(text)
        if len(lines := b"".join(map(records.line, group))) > room:
            lines = _short_lines(group)
        text += lines if len(lines) <= room else b""
    return text


def _by_reward(pair: tuple[dict[str, Any], object]) -> float:
    return float(pair[0]["reward"])


def _short_lines(samples: list[dict[str, Any]]) -> bytes:
    return b"".join(
        records.line({key: shortened(value) for key, value in one.items()}) for one in samples
    )


def _ends(groups: Groups, count: int) -> list[dict[str, Any]]:
    scored = [[one for one in group if one["reward"] is not None] for group in groups]
    ranked = [sorted(group, key=_reward) for group in scored if len(group) > 1]
    best = sorted((group[-1] for group in ranked), key=_reward)[-count:]
    worst = sorted((group[0] for group in ranked), key=_reward)[:count]
    return [*best, *worst]
