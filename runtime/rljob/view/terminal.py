"""A run in a terminal: as a live view, as samples, or as plain lines.

Text from outside only ever goes into `Text`, which unlike a string is not read as markup.
"""

from dataclasses import dataclass
from itertools import takewhile

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from rljob.core.text import plain
from rljob.view import charts, facts
from rljob.view.plot import Plot
from rljob.view.run import Run
from rljob.view.text import conversation

PHASE_COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red"}
SIDE_BY_SIDE = 72
"""The columns that two plots need."""
LEAST_ROWS, MOST_ROWS = 3, 10


@dataclass(frozen=True)
class Dashboard:
    """The live view: progress, curves and facts, fitted to the terminal."""

    run: Run

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        head, foot = _head(self.run), _labelled(facts.facts(self.run))
        used = len(console.render_lines(Group(head, foot), options.update(height=None)))
        rows = min(MOST_ROWS, console.height - used - 5)  # titles, steps, gaps, and the cursor
        shown = [chart for chart in (charts.reward(self.run), charts.throughput(self.run)) if chart]
        yield head
        if shown and rows >= LEAST_ROWS:
            shown = shown if options.max_width >= SIDE_BY_SIDE else shown[:1]
            plots = Table.grid(*(Column(ratio=1) for _ in shown), padding=(0, 2), expand=True)
            plots.add_row(*(Plot(chart, rows) for chart in shown))
            yield from ("", plots, "")
        yield foot


def _head(run: Run) -> RenderableType:
    status = run.status
    colour = PHASE_COLOURS.get(status.phase, "yellow")
    line = Table.grid(Column(), Column(ratio=1), Column(), padding=(0, 2), expand=True)
    line.add_row(
        Text.assemble((plain(run.name), "bold"), "  ", (status.phase, f"bold {colour}")),
        ProgressBar(
            run.total_steps or 1, status.step, complete_style=colour, finished_style=colour
        ),
        Text(plain(f"{status.progress}  {facts.time_left(status)}".strip())),
    )
    return Group(line, Text(plain(status.message), colour)) if status.message else line


def _labelled(texts: dict[str, str]) -> Table:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in texts.items():
        table.add_row(label, Text(text))
    return table


def samples(run: Run, count: int) -> RenderableType:
    parts: list[RenderableType] = []
    for title, chosen in run.extremes(count).items():
        parts.append(Rule(title, align="left", style="dim"))
        for sample in chosen:
            texts = {"prompt": sample.prompt, "completion": sample.completion}
            texts |= {"last words": sample.last_words} if sample.last_words else {}
            shown = _labelled({label: conversation(value) for label, value in texts.items()})
            parts += [Text(facts.caption(sample), "bold"), shown, ""]
    return Group(*parts) if parts else Text("There are no samples yet: they come with step 1.")


class ProgressLog:
    """Progress as plain lines, for a pipe: each step, result and message once."""

    def __init__(self) -> None:
        self._step = 0
        self._state = self._bottleneck = ""
        self._results: set[str] = set()

    def new_lines(self, run: Run) -> list[str]:
        status, total = run.status, str(run.total_steps or "?")
        if run.steps:  # A resumed run may have gone back, and does those steps again.
            self._step = min(self._step, run.steps[-1]["step"])
        fresh = [*takewhile(lambda line: line["step"] > self._step, reversed(run.steps))][::-1]
        self._step = fresh[-1]["step"] if fresh else self._step
        lines = [
            f"step {line['step']:>{len(total)}}/{total}  reward {line['reward']:.3f}  "
            f"{line['tokensPerSecond']:,.0f} tokens/s  {line['stepSeconds']:.1f} s"
            for line in fresh
        ]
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
