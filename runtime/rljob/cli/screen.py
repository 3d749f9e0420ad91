"""Shows a run as it goes: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from rljob.view import terminal
from rljob.view.run import Run


class Screen:
    def __init__(self, live: Live | None) -> None:
        self._live, self._lines = live, terminal.Lines()

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def show(self, run: Run) -> None:
        if self._live:
            self._live.update(terminal.dashboard(run), refresh=True)
        else:
            for line in self._lines.news(run):
                print(line, flush=True)

    def pass_over(self, run: Run) -> None:
        """Print no lines for what has happened so far."""
        self._lines.news(run)


@contextlib.contextmanager
def open_screen() -> Iterator[Screen]:
    """What is printed meanwhile appears above the view, whose last picture stays."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield Screen(None)
        return
    with Live(console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        yield Screen(live)
