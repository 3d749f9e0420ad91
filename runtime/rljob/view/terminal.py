"""A run in a terminal: as a live view, or as plain lines.

Text from outside only ever goes into `Text`, which unlike a string is not read as markup.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from rljob.core.text import plain
from rljob.view import charts, facts
from rljob.view.plot import Plot
from rljob.view.run import Run

PHASE_COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red"}
SIDE_BY_SIDE = 72
"""The columns that two plots need."""
ROOMY = 60
"""The columns that each plot needs, for there to be more than two."""
LEAST_ROWS, MOST_ROWS = 3, 10


@dataclass(frozen=True)
class Dashboard:
    """The live view: progress, curves and facts, fitted to the terminal."""

    run: Run

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        head, foot = _head(self.run), _labelled(facts.facts(self.run))
        used = len(console.render_lines(Group(head, foot), options.update(height=None)))
        rows = min(MOST_ROWS, console.height - used - 5)  # titles, steps, gaps, and the cursor
        width = options.max_width
        shown = charts.overview(self.run)[: max(2, width // ROOMY) if width >= SIDE_BY_SIDE else 1]
        yield head
        if shown and rows >= LEAST_ROWS:
            plots = Table.grid(*(Column(ratio=1) for _ in shown), padding=(0, 2), expand=True)
            plots.add_row(*(Plot(chart, rows) for chart in shown))
            yield from ("", plots, "")
        yield foot


def _head(run: Run) -> RenderableType:
    status = run.status
    colour = PHASE_COLOURS.get(status.phase, "yellow")
    if warm := run.current_warm_start:
        done, total = warm.step, warm.steps
    elif run.only_evaluates:
        done, total = int(status.phase == "Succeeded"), 1
    else:
        done, total = status.step, run.total_steps or 1
    line = Table.grid(Column(), Column(ratio=1), Column(), padding=(0, 2), expand=True)
    line.add_row(
        Text.assemble((plain(run.name), "bold"), "  ", (status.phase, f"bold {colour}")),
        ProgressBar(total, done, complete_style=colour, finished_style=colour),
        Text(f"{facts.progress(run)}  {facts.time_left(run)}".strip()),
    )
    return Group(line, Text(plain(status.message), colour)) if status.message else line


def _labelled(texts: dict[str, str]) -> Table:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in texts.items():
        table.add_row(label, Text(text))
    return table


class StepLog:
    """A line for each step of one kind, once."""

    def __init__(self, label: str, figures: dict[str, str]) -> None:
        """`figures` has the form of each column. One that a step lacks is left out."""
        self._label, self._figures, self._step = label, figures, 0

    def new_lines(self, steps: list[dict[str, Any]], total: int | None) -> list[str]:
        if steps:  # A resumed run may have gone back, and does those steps again.
            self._step = min(self._step, steps[-1]["step"])
        fresh = [*takewhile(lambda line: line["step"] > self._step, reversed(steps))][::-1]
        self._step = fresh[-1]["step"] if fresh else self._step
        return [self._line(line, str(total or "?")) for line in fresh]

    def _line(self, line: dict[str, Any], total: str) -> str:
        figures = (
            form.format(line[column])
            for column, form in self._figures.items()
            if line.get(column) is not None
        )
        return "  ".join([f"{self._label} {line['step']:>{len(total)}}/{total}", *figures])


class ProgressLog:
    """Progress as plain lines, for a pipe: each step, result and message once."""

    def __init__(self) -> None:
        pace = {"tokensPerSecond": "{:,.0f} tokens/s", "stepSeconds": "{:.1f} s"}
        scores = {"reward": "reward {:.3f}", "teacherKL": "teacher KL {:.3f}"}
        self._warm_start = StepLog("warm start", {"loss": "loss {:.3f}"} | pace)
        self._steps = StepLog("step", scores | pace)
        self._state = self._bottleneck = ""
        self._results: set[str] = set()

    def new_lines(self, run: Run) -> list[str]:
        status = run.status
        lines = self._warm_start.new_lines(run.warm_start, run.total_warm_start_steps)
        lines += self._steps.new_lines(run.steps, run.total_steps)
        for result in map(facts.evaluation, [*run.evaluations, *(status.evaluation or ())]):
            if result not in self._results:
                self._results.add(result)
                lines.append(f"evaluation {result}")
        if (bottleneck := facts.facts(run).get("Bottleneck", "")) not in ("", self._bottleneck):
            self._bottleneck = bottleneck
            lines.append(f"bottleneck: {bottleneck}")
        state = plain(f"{status.phase}: {status.message}" if status.message else status.phase)
        if state != self._state:
            self._state = state
            lines.append(state)
        return lines
