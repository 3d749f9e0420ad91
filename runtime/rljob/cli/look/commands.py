"""The arguments of the commands that look at runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from rljob.cli import options
from rljob.cli.options import JobName, ReaderImage, RunName
from rljob.cli.program import command, open_run, open_runs

if TYPE_CHECKING:
    from rljob.cli.cluster.kubectl import Cluster


@command
def watch(run: RunName, cluster: "Cluster", image: ReaderImage = None) -> None:
    """Show a run's progress and curves until it ends."""
    from rljob.cli.look.watch import watch

    with open_run(run, cluster, image) as source:
        watch(source)


@command
def samples(
    run: RunName,
    cluster: "Cluster",
    held_out: Annotated[str | None, Argument(metavar="SET", hidden=True)] = None,
    step: Annotated[
        str | None, Option(metavar="N", help="A step, last, or a range such as 10-20.")
    ] = None,
    row: Annotated[
        int | None, Option(min=0, help="A prompt's whole group. Without --step, over time.")
    ] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="One dataset of a mix.")] = None,
    evaluation: Annotated[
        bool, Option("--evaluation", help="Held-out samples. A set's name may follow.")
    ] = False,
    search: Annotated[
        str | None, Option(metavar="TEXT", help="Those with this text, in any case.")
    ] = None,
    without: Annotated[
        str | None, Option(metavar="TEXT", help="Those whose completion lacks this text.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="NAME", help="Rank by length, advantage or a reward's name.")
    ] = None,
    count: Annotated[int, Option(min=1, help="How many of the best, and of the worst.")] = 3,
    every: Annotated[bool, Option("--all", help="Not only the best and the worst.")] = False,
    as_json: Annotated[bool, Option("--json", help="All of them, as a JSON array.")] = False,
    image: ReaderImage = None,
) -> None:
    """Show the best and the worst recent samples, or those of any step, row or evaluation."""
    if held_out and (dataset or not evaluation):
        raise BadParameter(f"unexpected argument {held_out}")
    from rljob.cli.look.query import SampleQuery, parse_steps
    from rljob.cli.look.samples import SampleListing, samples

    query = SampleQuery(parse_steps(step), row, held_out or dataset, evaluation, search, without)
    with open_run(run, cluster, image) as source:
        samples(source, query, SampleListing(count, by, every, as_json))


@command
def logs(
    job: JobName,
    cluster: "Cluster",
    role: Annotated[options.PodRole, Option(help="Whose log.")] = options.PodRole.trainer,
    index: Annotated[int, Option(min=0, help="Which replica, worker or sandbox.")] = 0,
    container: Annotated[str | None, Option("--container", "-c", help="Such as sidecar.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    previous: Annotated[bool, Option("--previous", "-p", help="Before its restart.")] = False,
    tail: Annotated[int, Option(min=-1, help="Only the last lines; -1 is all.")] = -1,
) -> None:
    """Print the log of a job's trainer, or of another of its containers."""
    from rljob.cli.look.logs import PodLog

    PodLog(cluster, role, index, container, follow, previous, tail).show(job)


@command
def wait(
    run: RunName,
    cluster: "Cluster",
    timeout: Annotated[
        float | None, Option(parser=options.to_seconds, metavar="TIME", help="Such as 90s or 2h.")
    ] = None,
) -> None:
    """Wait for a run or a sweep to end. Exit with 0 on success, 1 on failure, 124 on a timeout."""
    from rljob.cli.look.wait import time_limit, wait
    from rljob.cli.sources import find_run_or_sweep

    with time_limit(timeout):
        wait(find_run_or_sweep(run, cluster, None))


@command
def report(
    runs: options.RunNames,
    cluster: "Cluster",
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default NAME.html, or comparison.html.")
    ] = None,
    image: ReaderImage = None,
) -> None:
    """Write one HTML page with the curves, evaluation, samples and spec of one or more runs."""
    from rljob.cli.look.report import report

    with open_runs(runs, cluster, image) as sources:
        report(sources, output)
