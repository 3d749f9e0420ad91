"""A chart in braille characters, each of which is a grid of 2 by 4 dots."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, pairwise

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from rljob.view.charts import Chart, Point
from rljob.view.text import number

BRAILLE = 0x2800
DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""The bit of each dot, by column and from the bottom up."""
COLOURS = ("cyan", "yellow", "magenta", "green", "blue")
MARGIN = 8


@dataclass(frozen=True)
class Plot:
    """A chart that rich draws in `rows` lines, between a title and the steps."""

    chart: Chart
    rows: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns, simple = max(options.max_width - MARGIN - 1, 2), options.ascii_only
        across, up, lines = self.chart.layout(most=2 * columns)
        title = Text.assemble((self.chart.title, "bold"), no_wrap=True, overflow="crop")
        cells: dict[tuple[int, int], tuple[str, str]] = {}
        for curve, line, colour in zip(self.chart.curves, lines, cycle(COLOURS)):
            title.append(f"  {curve.name} {number(curve.points[-1][1])}", colour)
            dots = [(x * (2 * columns - 1), y * (4 * self.rows - 1)) for x, y in line]
            bits: dict[tuple[int, int], int] = defaultdict(int)
            for dot in dots if curve.sparse else _joined(dots):
                x, y = map(round, dot)
                bits[x // 2, y // 4] |= DOTS[x % 2][y % 4]
            for cell, pattern in bits.items():
                mark = "o" if curve.sparse else "*" if simple else chr(BRAILLE + pattern)
                cells[cell] = mark, colour
        yield title
        labels = {0: number(up.ticks[0]), self.rows - 1: number(up.ticks[-1])}
        for row in reversed(range(self.rows)):
            edge = f"{labels.get(row, ''):>{MARGIN - 1}} {'|' if simple else '│'}"
            marks = (cells.get((column, row), " ") for column in range(columns))
            yield Text.assemble((edge, "dim"), *marks, no_wrap=True, overflow="crop")
        last = f"step {across.ticks[-1]:,.0f}"
        yield Text(
            f"{'0':>{MARGIN + 2}}{last:>{columns - 1}}", "dim", no_wrap=True, overflow="crop"
        )


def _joined(dots: list[Point]) -> Iterator[Point]:
    yield dots[0]
    for (x0, y0), (x1, y1) in pairwise(dots):
        count = int(max(abs(x1 - x0), abs(y1 - y0))) + 1
        for index in range(1, count + 1):
            yield x0 + (x1 - x0) * index / count, y0 + (y1 - y0) * index / count
