"""The arguments of the commands that list, compare, copy and remove runs."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rljob.cli import options
from rljob.cli.options import AsJson, ReaderImage, RunName, RunNames, not_empty, to_folder
from rljob.cli.program import command, open_run, open_runs

if TYPE_CHECKING:
    from rljob.cli.cluster.kubectl import Cluster

BulkyPart = StrEnum("BulkyPart", ["checkpoints", "model", "rollouts", "trackers"])


class EndPhase(StrEnum):
    """A phase in which a run can be removed."""

    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    SUSPENDED = "Suspended"
    REPLACED = "Replaced"
    DELETED = "Deleted"
    FETCHED = "Fetched"


def _to_age(text: str) -> float:
    if text[-1:].isdecimal():  # a bare 7 would be seconds, and choose every run
        raise typer.BadParameter("give a time with its unit, such as 12h or 7d")
    return options.to_seconds(text)


@command
def list_(
    cluster: "Cluster",
    folder: Annotated[
        Path | None,
        Argument(metavar="DIR", parser=to_folder, help="List the runs in this folder instead."),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Start no pod to read the claims of deleted jobs.")
    ] = False,
    as_json: AsJson = False,
    image: ReaderImage = None,
) -> None:
    """List the runs in the namespace, with those whose RLJob is gone."""
    from rljob.cli.runs.listing import list_runs

    list_runs(cluster, folder, image, quick=quick, as_json=as_json)


@command
def compare(
    runs: RunNames, cluster: "Cluster", as_json: AsJson = False, image: ReaderImage = None
) -> None:
    """Set runs side by side: the settings that differ, and the results."""
    from rljob.cli.runs.compare import compare

    with open_runs(runs, cluster, image) as sources:
        compare(sources, as_json=as_json)


@command
def fetch(
    run: RunName,
    cluster: "Cluster",
    output: Annotated[
        Path | None,
        Option("--output", "-o", parser=to_folder, metavar="DIR", help="By default runs/NAME."),
    ] = None,
    parts: Annotated[
        list[BulkyPart] | None,
        Option(
            "--with", metavar="PART", help=f"Also one of {', '.join(BulkyPart)}. May be repeated."
        ),
    ] = None,
    everything: Annotated[bool, Option("--all", help="Leave nothing out.")] = False,
    image: ReaderImage = None,
) -> None:
    """Copy a run's files to this computer. Run again, it copies what has changed."""
    from rljob.cli.runs.fetch import fetch

    with open_run(run, cluster, image) as source:
        fetch(source, output or Path("runs", source.name), parts or [], everything=everything)


@command
def prune(
    cluster: "Cluster",
    runs: Annotated[
        list[str] | None,
        Argument(metavar="RUN", callback=not_empty, help="Runs or sweeps, as `list` names them."),
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="NAME", callback=not_empty, help="Only this sweep's runs.")
    ] = None,
    older_than: Annotated[
        float | None,
        Option(parser=_to_age, metavar="TIME", help="Only those that ended so long ago, as in 7d."),
    ] = None,
    phases: Annotated[
        list[EndPhase] | None,
        Option(
            "--phase",
            metavar="PHASE",
            case_sensitive=False,
            help=f"Only those in one of {', '.join(EndPhase)}. May be repeated.",
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        Option(
            "--in", parser=to_folder, metavar="DIR", help="Choose among the runs in this folder."
        ),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would go.")] = False,
    image: ReaderImage = None,
) -> None:
    """Remove the chosen runs with their results, after showing them."""
    if not (runs or sweep or older_than or phases):
        raise typer.BadParameter("choose runs: by name, or with --sweep, --older-than or --phase")
    if "" in (cluster.chosen_namespace, cluster.context):
        raise typer.BadParameter("--namespace or --context is empty. Is a variable not set?")
    if folder and (runs or sweep):
        raise typer.BadParameter(
            "--in goes with --older-than and --phase. Name a folder by its path"
        )
    from rljob.cli.runs.prune import PruneChoice, prune

    choice = PruneChoice(runs or [], sweep, older_than, phases or [], folder)
    prune(choice, cluster, image, yes=yes, dry_run=dry_run)
