"""The arguments of the commands that take a run's results away."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rljob.cli import options
from rljob.cli.options import ReaderImage, RunName
from rljob.cli.program import command, open_run

if TYPE_CHECKING:
    from rljob.cli.cluster.kubectl import Cluster


@command
def export(
    run: RunName,
    cluster: "Cluster",
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="By default NAME-adapter, NAME-model or NAME-merged."),
    ] = None,
    checkpoint: Annotated[
        str | None, Option(help="newest, best or a step, in place of the result.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Write a whole model, with tokenizer.")] = False,
    base: Annotated[
        str | None, Option(help="A copy of the base model: a folder here, or a hub id.")
    ] = None,
    dtype: Annotated[
        options.Dtype | None, Option(help="With --merge: by default the run's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="With --merge: run the model's own code here.")
    ] = False,
    push: Annotated[
        str | None, Option(metavar="REPO", help="Also upload it to this repository of the hub.")
    ] = None,
    public: Annotated[bool, Option("--public", help="With --push: anyone may read it.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="With --push: replace all the repository's files.")
    ] = False,
    image: ReaderImage = None,
) -> None:
    """Fetch a run's adapter or model with its tokenizer and a model card, even while it trains."""
    if not merge and (dtype or trust_remote_code):
        raise typer.BadParameter("--dtype and --trust-remote-code need --merge")
    if push is None and (public or overwrite):
        raise typer.BadParameter("--public and --overwrite need --push")
    from rljob.cli.results.export import MergeOptions, PushOptions, export

    with open_run(run, cluster, image) as source:
        merging = MergeOptions(dtype and dtype.value, trust_remote_code) if merge else None
        pushing = None if push is None else PushOptions(push, public, overwrite)
        export(source, output, checkpoint, merging, base, pushing)
