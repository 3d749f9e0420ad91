"""Shows a run as it goes: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from rljob.view import terminal
from rljob.view.run import Run


class Screen:
    """Where a run is shown: in the `live` view if there is one, else as new lines."""

    def __init__(self, live: Live | None, *, warns: bool = True) -> None:
        self.live, self.log, self._warns = live, terminal.ProgressLog(warns=warns), warns

    def show(self, run: Run) -> None:
        if self.live:
            self.live.update(terminal.Dashboard(run, self._warns), refresh=True)
        else:
            for line in self.log.new_lines(run):
                print(line, flush=True)


@contextlib.contextmanager
def open_screen(*, warns: bool = True) -> Iterator[Screen]:
    """Open the screen. Other output appears above a live view, whose last picture stays.

    A caller that prints the warnings' messages itself turns `warns` off.
    """
    console = Console(highlight=False, markup=False, emoji=False)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield Screen(None, warns=warns)
        return
    with Live(console=console, auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
        yield Screen(live, warns=warns)
