"""The arguments of the commands that look at runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rljob.cli import options
from rljob.cli.options import JobName, ReaderImage, RunName
from rljob.cli.program import command, open_run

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
    count: Annotated[int, Option(min=1, help="How many of each.")] = 3,
    image: ReaderImage = None,
) -> None:
    """Show the best and the worst recent samples."""
    from rljob.cli.look.samples import samples

    with open_run(run, cluster, image) as source:
        samples(source, count)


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
    """Wait for a run's end. Exit with 0 on success, 1 on failure, 124 on a timeout."""
    from rljob.cli.look.wait import time_limit, wait

    with time_limit(timeout), open_run(run, cluster) as source:
        wait(source)


@command
def report(
    run: RunName,
    cluster: "Cluster",
    output: Annotated[Path | None, Option("--output", "-o", help="By default NAME.html.")] = None,
    image: ReaderImage = None,
) -> None:
    """Write one HTML page with a run's curves, evaluation, samples and spec."""
    from rljob.cli.look.report import report

    with open_run(run, cluster, image) as source:
        report(source, output)
