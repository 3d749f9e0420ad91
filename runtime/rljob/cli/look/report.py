"""`rljob report`: writes runs as one HTML page."""

from pathlib import Path

from rljob.cli.selection import REPORT
from rljob.cli.sources import RunSource, load_run
from rljob.core.errors import JobError, Reason, fail_as
from rljob.view.run import FILES


def report(source: RunSource, output: Path | None) -> None:
    from rljob.view.report import page

    output = output or Path(f"{source.name}.html")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if REPORT not in file.read(4096):
                message = f"{output} exists, and is not an earlier report"
                raise JobError(Reason.INVALID_OUTPUT, message)
    text = page(load_run(source, *FILES))
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write {output}", OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    print(f"Wrote {output}")
