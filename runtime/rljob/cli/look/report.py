"""`rljob report`: writes runs as one HTML page."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

from rljob.cli.selection import REPORT
from rljob.cli.sources import RunSource, load_runs, side_by_side
from rljob.core.errors import JobError, Reason, fail_as
from rljob.core.retry import retrying
from rljob.view.report.digest import ReportFiles, RunDigest
from rljob.view.report.page import page
from rljob.view.report.selection import SampleSelection


def report(sources: Sequence[RunSource], output: Path | None) -> None:
    output = output or Path(f"{sources[0].name}.html" if len(sources) == 1 else "comparison.html")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if REPORT not in file.read(4096):
                message = f"{output} exists, and is not an earlier report"
                raise JobError(Reason.INVALID_OUTPUT, message)
    parsing = threading.Lock()  # a long run takes much memory until it is digested

    @retrying(tries=2)  # the trainer may have ended just now
    def digest(source: RunSource) -> RunDigest:
        status = source.status()
        try:
            with contextlib.closing(source), source.reading() as folder:
                files = ReportFiles.read(folder, status, len(sources))
        except JobError as error:
            if error.reason != Reason.NO_RESULTS or len(sources) == 1:
                raise
            (waiting,) = load_runs([source])  # as when a sweep's jobs take turns
            return RunDigest.of(waiting, SampleSelection())
        with parsing:
            return RunDigest.load(source.name, status, files, len(sources))

    text = page(side_by_side(digest, sources))
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write {output}", OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    print(f"Wrote {output}")
