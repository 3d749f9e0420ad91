"""Curves as the page's script reads them: few enough points to be quick, and no spike left out."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rljob.view.curves import Bucket, Chart, Curve

LEAST_POINTS, MOST_POINTS = 200, 2000
"""Of a curve that is thinned out."""


@dataclass(frozen=True)
class PageChart:
    topic: str
    title: str
    supervised: bool
    curves: list[dict[str, Any]]


def thinned(topics: dict[str, list[Chart]], points: int) -> list[PageChart]:
    """A run's charts, with about as many points in all."""
    count = sum(len(chart.curves) for charts in topics.values() for chart in charts)
    most = min(max(points // (count or 1), LEAST_POINTS), MOST_POINTS)
    return [
        PageChart(topic, one.title, one.supervised, [_curve(curve, most) for curve in one.curves])
        for topic, charts in topics.items()
        for one in charts
    ]


def arranged(runs: Sequence[list[PageChart]], topics: Sequence[str]) -> list[dict[str, Any]]:
    """The charts of all runs by topic. Several runs share a chart for each kind of curve."""
    merged: dict[tuple[str, str], PageChart] = {}
    for index, charts in enumerate(runs):
        for chart in charts:
            shared = merged.setdefault((chart.topic, chart.title), replace(chart, curves=[]))
            shared.curves.extend(curve | {"run": index} for curve in chart.curves)
    by_topic: dict[str, list[PageChart]] = defaultdict(list)
    for chart in merged.values():
        by_topic[chart.topic] += _apart(chart) if len(runs) > 1 else [chart]
    return [{"title": topic, "charts": by_topic[topic]} for topic in topics if topic in by_topic]


def _apart(chart: PageChart) -> list[PageChart]:
    """A chart for each kind of curve, in which a colour can then stand for a run."""
    kinds = defaultdict(list)
    for curve in chart.curves:
        kinds[curve["name"], curve["heldOut"]].append(curve)
    if len(kinds) == 1 and not chart.curves[0]["heldOut"]:
        return [chart]
    return [
        replace(chart, title=f"{chart.title}: {name}", curves=curves)
        for (name, _), curves in kinds.items()
    ]


def _curve(curve: Curve, most: int) -> dict[str, Any]:
    """A curve's points. If it has too many, each stands for `width` steps and has their range."""
    about = {
        "name": curve.name,
        "label": curve.label,
        "heldOut": curve.held_out,
        "last": curve.values[-1],
    }
    if len(curve.steps) <= most or curve.held_out:  # only so many evaluations are read
        errors = {"errors": _short(curve.errors)} if any(curve.errors) else {}
        return about | {"width": 1, "steps": curve.steps, "values": _short(curve.values)} | errors
    widths = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    width = next(width for width in widths if width * most >= curve.steps[-1])
    steps, means, lows, highs, peaks = zip(*map(_point, curve.buckets(width)), strict=True)
    ranges = {"lows": _short(lows), "highs": _short(highs), "peaks": peaks}
    return about | {"width": width, "steps": steps, "values": _short(means)} | ranges


def _point(bucket: Bucket) -> tuple[int, float, float, float, int]:
    mean, low, high = bucket.mean, min(bucket.values), max(bucket.values)
    peak = bucket.values.index(high if high - mean >= mean - low else low)
    return bucket.steps[-1], mean, low, high, bucket.steps[peak]


def _short(values: Sequence[float | None]) -> list[float | None]:
    return [value and float(f"{value:.6g}") for value in values]
