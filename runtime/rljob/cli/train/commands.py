"""The arguments of the commands that start a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rljob.cli import options
from rljob.cli.options import ManifestPath, ReaderImage
from rljob.cli.program import command

if TYPE_CHECKING:
    from rljob.cli.cluster.kubectl import Cluster


@command
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where.")] = Path(),
    template: Annotated[
        options.Template, Option("--template", "-t", metavar="NAME", help="One of those above.")
    ] = options.Template.digits,
) -> None:
    """Write a small working project: a manifest, data and the task's code.

    digits  Plain text and a reward function, on two CPU cores.
    chat    Conversations and two rewards, on two CPU cores.
    agent   A program on the openai client, on two CPU cores.
    tools   An environment with tools to call, on two GPUs.
    math    Word problems and the built-in math reward, on two GPUs.
    """
    from rljob.cli.train.init import init

    init(folder, template.value)


@command
def validate(manifest: ManifestPath, overrides: options.Overrides = None) -> None:
    """Check the manifest, the dataset and the reward code, with no GPU."""
    from rljob.cli.train.validate import validate

    validate(manifest, overrides or [])


@command
def run(
    manifest: ManifestPath,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
    overrides: options.Overrides = None,
) -> None:
    """Train on this computer, with no cluster. Run again, it resumes."""
    from rljob.cli.train.run import run

    run(manifest, output, overrides or [])


@command
def submit(
    manifest: ManifestPath,
    cluster: "Cluster",
    name: Annotated[str | None, Option(help="In place of metadata.name.")] = None,
    overrides: options.Overrides = None,
    sweeps: Annotated[
        list[str] | None,
        Option("--sweep", metavar="PATH=A,B,C", help="A job for each value. May be repeated."),
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Start afresh in place of the old job, whose results stay.")
    ] = False,
) -> None:
    """Ship the manifest's folder to the cluster, and apply the job."""
    from rljob.cli.train.submit import SubmitOptions, submit

    submit(manifest, cluster, SubmitOptions(name, overrides or [], sweeps or [], replace))


@command
def upload(
    folder: Annotated[Path, Argument(metavar="DIR", help="A PEFT adapter.")],
    location: Annotated[str, Argument(metavar="pvc://CLAIM/FOLDER", help="Where it goes.")],
    cluster: "Cluster",
    create: Annotated[bool, Option("--create", help="Make the claim if there is none.")] = False,
    storage_class: Annotated[str | None, Option(help="With --create: its class.")] = None,
    node_selector: options.NodeSelector = None,
    image: ReaderImage = None,
) -> None:
    """Put an adapter that is too big for `submit` on a claim, for lora.initFrom."""
    if storage_class and not create:
        raise typer.BadParameter("--storage-class needs --create")
    from rljob.cli.train.upload import UploadOptions, upload

    nodes = options.to_labels(node_selector or [])
    upload(folder, location, cluster, UploadOptions(create, storage_class, nodes, image))
