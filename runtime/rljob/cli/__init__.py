"""The `rljob` command."""

import contextlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rljob.api.errors import JobError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
Manifest = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="An RLJob manifest.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rljob {importlib.metadata.version('rljob')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """RL post-training of language models, from one manifest."""


@app.command()
def run(
    manifest: Manifest,
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's folder.")],
) -> None:
    """Train on this computer, with no cluster. Run again, it resumes."""
    with _errors():
        from rljob.cli.run import run

        run(manifest, output)


@app.command()
def validate(manifest: Manifest) -> None:
    """Check the manifest, the dataset and the reward code, with no GPU."""
    with _errors():
        from rljob.cli.validate import validate

        validate(manifest)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Exit with 2 for bad input and 1 for any other failure. Commands import inside this."""
    try:
        yield
    except JobError as error:
        print(f"error: {error.message} ({error.reason})", file=sys.stderr)
        raise typer.Exit(2 if error.reason.startswith("Invalid") else 1) from None
    except ModuleNotFoundError as error:
        print(f"error: {error}. Install rljob with its `trainer` extra", file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    app(prog_name="rljob")
