"""`rljob samples`: shows what the model wrote."""

from rich.console import Console

from rljob.cli.sources import RunSource, load_run
from rljob.store.layout import SAMPLES, SPEC
from rljob.view import transcript


def samples(source: RunSource, count: int) -> None:
    Console(highlight=False).print(transcript.samples(load_run(source, SAMPLES, SPEC), count))
