"""`rljob compare`: runs side by side, with the settings that differ and then the results."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rljob.api.status import EvaluationStatus
from rljob.cli.runs.results import HeldOutResult, RunResults, verdicts
from rljob.cli.sources import RunSource, load_runs
from rljob.core.text import plain
from rljob.store.layout import EVALUATION_FILES, METRICS, WARM_START
from rljob.view.comparison import LAST_STEPS, differences, without_digests
from rljob.view.text import duration, number

LABELS = {
    "entropy": "entropy",
    "teacherKL": "teacher KL",
    "completionLength": "mean length",
    "p95CompletionLength": "95th percentile",
    "truncated": "share truncated",
}
LONGEST_VALUE, CONTEXT = 60, 12
WIDEST_LABEL, WIDEST_VALUE, GAP = 30, 20, 2

Section = dict[str, list[str]]
"""Rows by their labels, each with a cell for each run."""


def compare(sources: Sequence[RunSource], *, as_json: bool) -> None:
    runs = load_runs(sources, METRICS, WARM_START, EVALUATION_FILES, release=True)
    changed, results = differences(runs), list(map(RunResults.of, runs))
    judged, unknown = verdicts(runs, results), without_digests(runs)
    if as_json:
        document = {
            "runs": [one.model_dump(mode="json") for one in results],
            "differences": changed,
            "withoutDigests": unknown,
            "verdicts": [one.model_dump(mode="json") for one in judged],
        }
        print(json.dumps(document, indent=2))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    settings = {path: _values(values) for path, values in changed.items()}
    sections = {"Settings that differ": settings} | dict(_sections(results))
    for table in _tables([run.name for run in runs], sections, console.width):
        console.print(table, "")
    notes = [f"{one.name}: {one.text}" for one in judged]
    if len(runs) > 1 and unknown:
        notes.insert(
            0, f"The code and data of {', '.join(unknown)} are not recorded, and may differ."
        )
    if len(runs) > 1 and not changed:
        notes.insert(0, "The settings are the same.")
    if judged:
        notes.append(
            "± is one standard error. It does not cover how much another seed would differ."
        )
    for note in notes:
        console.print(Text(plain(note)))


def _sections(results: Sequence[RunResults]) -> Iterator[tuple[str, Section]]:
    def row(cell: Callable[[RunResults], str]) -> list[str]:
        return list(map(cell, results))

    def columns(maps: Sequence[dict[str, float]]) -> Section:
        names = dict.fromkeys(name for one in maps for name in one)
        return {name: [number(one.get(name)) for one in maps] for name in names}

    rewards = columns([one.rewards for one in results])
    figures = columns([one.figures for one in results])
    yield (
        f"Training, last {LAST_STEPS} steps",
        {"reward": row(lambda one: _measured(one.reward, one.reward_standard_error))}
        | {f"  {name}": cells for name, cells in rewards.items()}
        | {label: figures[name] for name, label in LABELS.items() if name in figures},
    )
    for name in dict.fromkeys(name for one in results for name in one.evaluation):
        own = [one.evaluation.get(name) for one in results]
        yield f"Held-out set {name}", _held_out(own, columns)
    yield (
        "Run",
        {
            "phase": row(lambda one: one.phase),
            "step": row(lambda one: one.progress or "-"),
            "seconds a step": row(lambda one: number(one.step_seconds)),
            "tokens a second": row(lambda one: number(one.tokens_per_second)),
            "training time": row(lambda one: duration(s) if (s := one.training_seconds) else "-"),
            "warnings": row(lambda one: "\n".join(w.reason for w in one.warnings) or "none"),
        },
    )


def _held_out(
    results: Sequence[HeldOutResult | None], columns: Callable[[list[dict[str, float]]], Section]
) -> Section:
    def score(result: EvaluationStatus | None) -> str:
        return _measured(result.reward, result.standard_error) if result else "-"

    def figures(last: EvaluationStatus) -> dict[str, float]:
        own = {f"  {name}": mean for name, mean in (last.rewards or {}).items() if "/" not in name}
        more = {
            f"pass@{last.k}": last.pass_at_k,
            "teacher KL": last.teacher_kl,
            "mean length": last.completion_length,
            "share truncated": last.truncated,
        }
        return own | {label: value for label, value in more.items() if value is not None}

    lasts = [one.last if one else None for one in results]
    bests = [one.best if one else None for one in results]
    return {
        "last step": [str(one.step) if one else "-" for one in lasts],
        "reward": list(map(score, lasts)),
        **columns([figures(one) if one else {} for one in lasts]),
        "best step": [str(one.step) if one else "-" for one in bests],
        "best reward": list(map(score, bests)),
    }


def _measured(value: float | None, error: float | None) -> str:
    return number(value) if value is None or error is None else f"{number(value)} ± {error:.2g}"


def _values(values: Sequence[Any]) -> list[str]:
    """A setting's values. Long ones are cut to where they begin to differ."""
    texts = [
        value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for value in values
    ]
    long = [text for text in texts if len(text) > LONGEST_VALUE]
    unlike = (at for at, column in enumerate(zip_longest(*long)) if len(set(column)) > 1)
    start = max(0, next(unlike, 0) - CONTEXT)

    def cut(text: str) -> str:
        if text not in long:
            return text
        end = start + LONGEST_VALUE
        return "…" * bool(start) + text[start:end] + "…" * (len(text) > end)

    return ["-" if value is None else cut(text) for value, text in zip(values, texts, strict=True)]


def _tables(names: Sequence[str], sections: dict[str, Section], width: int) -> Iterator[Table]:
    """One table, or several if the runs do not fit side by side."""

    def widest(texts: Iterable[str]) -> int:
        return max(cell_len(line) for text in texts for line in plain(text).split("\n"))

    rows = [row for section in sections.values() for row in section.items()]
    labels = widest([*sections, *(_label(label) for label, _ in rows)])
    values = min(widest(cell for _, cells in rows for cell in cells), WIDEST_VALUE)
    fitting = max(1, (width - labels) // (max(values, widest(names)) + GAP))
    count = math.ceil(len(names) / math.ceil(len(names) / fitting))  # so that none is left alone
    for first in range(0, len(names), count):
        own = slice(first, first + count)
        columns = (Column(overflow="fold") for _ in names[own])
        table = Table.grid(Column(width=labels, overflow="fold"), *columns, padding=(0, GAP))
        table.add_row("", *(Text(plain(name), "bold") for name in names[own]))
        for title, section in sections.items():
            known = {label: row[own] for label, row in section.items() if set(row[own]) != {"-"}}
            if known:
                table.add_row(Text(plain(title), "bold"))
            for label, cells in known.items():
                table.add_row(*(Text(plain(text)) for text in (_label(label), *cells)))
        yield table


def _label(text: str) -> str:
    """Indent a row's label, and break a long one after a dot or a space."""
    lines = ["  "]
    for part in re.split(r"(?<=[. ])", text):
        if lines[-1].strip() and len(lines[-1] + part) > WIDEST_LABEL:
            lines.append("    ")
        lines[-1] += part
    return "\n".join(lines)
