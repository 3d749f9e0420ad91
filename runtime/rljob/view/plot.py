"""A chart in braille characters, each of which is a grid of 2 by 4 dots."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console
from rich.text import Text

from rljob.view.curves import Chart, Curve
from rljob.view.text import estimate, number

Point = tuple[float, float]

BRAILLE = 0x2800
DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))
"""The bit of each dot, by column and from the bottom up."""
COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
MORE_COLOURS = ("dark_orange", "medium_purple1", "grey58", "pink1", "orange4", "yellow4")
"""For a terminal of 256 colours or more. Another would show them as those above."""
LEGEND_LINES = 3
MARGIN = 8


@dataclass(frozen=True)
class Axis:
    """An axis that takes in zero, and ends at round numbers."""

    low: float
    high: float

    @classmethod
    def over(cls, values: list[float]) -> "Axis":
        low, high = min(0, *values), max(0, *values)
        rough = (high / 5 - low / 5) or 0.2
        power = 10 ** math.floor(math.log10(rough))
        gap = next(n * power for n in (1, 2, 5, 10) if n * power >= 0.999 * rough)
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        return cls(first * gap, max(last, first + 1) * gap)

    def share(self, value: float) -> float:
        """A value's position, from 0 at the low end to 1 at the high."""
        return (value - self.low) / (self.high - self.low)


class Plot:
    """A chart of a given width. It has as many of the curves as have a colour and a name."""

    def __init__(self, chart: Chart, width: int, console: Console) -> None:
        self._columns, self._console = max(width - MARGIN - 1, 2), console
        self._ascii = console.options.ascii_only
        colours = COLOURS + (MORE_COLOURS if console.color_system in ("256", "truecolor") else ())
        self._drawn = list(zip(chart.curves, colours, strict=False))
        while len(legend := self._legend(chart, width)) > LEGEND_LINES and len(self._drawn) > 1:
            self._drawn.pop()
        self.legend, self._supervised = legend, chart.supervised

    def draw(self, legend_lines: int, rows: int, warned: Sequence[int] = ()) -> Text:
        """The legend, `rows` lines of curves with the `warned` steps marked, and the steps."""
        last = max(1, *(curve.steps[-1] for curve, _ in self._drawn))
        lines = [self._thinned(curve, last) for curve, _ in self._drawn]
        up = Axis.over([y for line in lines for _, y in line])
        cells: dict[tuple[int, int], tuple[str, str]] = {}
        for (curve, colour), line in zip(self._drawn, lines, strict=True):
            dots = [(self._across(x / last), up.share(y) * (4 * rows - 1)) for x, y in line]
            bits: dict[tuple[int, int], int] = defaultdict(int)
            for dot in dots if curve.held_out else _joined(dots):
                x, y = map(round, dot)
                bits[x // 2, y // 4] |= DOTS[x % 2][y % 4]
            for cell, pattern in bits.items():
                mark = "o" if curve.held_out else "*" if self._ascii else chr(BRAILLE + pattern)
                cells[cell] = mark, colour
        for step in () if self._supervised else warned:
            column = round(self._across(min(step / last, 1))) // 2
            for row in range(rows):
                cells.setdefault((column, row), ("!" if self._ascii else "┊", "dim red"))
        texts = [*self.legend, *[Text()] * (legend_lines - len(self.legend))]
        labels = {0: number(up.low), rows - 1: number(up.high)}
        for row in reversed(range(rows)):
            edge = f"{labels.get(row, ''):>{MARGIN - 1}} {'|' if self._ascii else '│'}"
            marks = (cells.get((column, row), " ") for column in range(self._columns))
            texts.append(Text.assemble((edge, "dim"), *marks))
        texts.append(Text(f"{'0':>{MARGIN + 2}}{f'step {last:,}':>{self._columns - 1}}", "dim"))
        return Text("\n", no_wrap=True, overflow="crop").join(texts)

    def _legend(self, chart: Chart, width: int) -> list[Text]:
        entries = []
        for curve, colour in self._drawn:
            last = estimate(curve.values[-1], curve.errors[-1] if curve.errors else None)
            entries.append(Text(spelt_for(self._console, f"{curve.label} {last}"), colour))
        if more := len(chart.curves) - len(self._drawn):
            entries.append(Text(f"{more} more in the report", "dim"))
        lines = [Text.assemble((chart.title, "bold"))]
        for entry in entries:
            if lines[-1].cell_len + 2 + entry.cell_len > width:
                lines.append(Text())
            lines[-1].append("  ").append(entry)
        return lines

    def _thinned(self, curve: Curve, last: int) -> list[Point]:
        """About one point for each dot across, which is the mean of those that fall on it."""
        buckets = curve.buckets(math.ceil(last / (2 * self._columns)))
        return [((one.steps[0] + one.steps[-1]) / 2, one.mean) for one in buckets]

    def _across(self, share: float) -> float:
        return share * (2 * self._columns - 1)


def spelt_for(console: Console, text: str) -> str:
    return text.replace("±", "+/-") if console.options.ascii_only else text


def _joined(dots: list[Point]) -> Iterator[Point]:
    yield dots[0]
    for (x0, y0), (x1, y1) in pairwise(dots):
        count = int(max(abs(x1 - x0), abs(y1 - y0))) + 1
        for index in range(1, count + 1):
            yield x0 + (x1 - x0) * index / count, y0 + (y1 - y0) * index / count
