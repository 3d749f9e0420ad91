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

NewName = Annotated[str | None, Option(help="Of the new job, or of a folder beside the run's.")]
NewFolder = Annotated[
    Path | None, Option("--output", "-o", help="Run on this computer, in this new folder.")
]
ProjectFiles = Annotated[
    Path | None, Option(metavar="DIR", help="The project's folder, for files that the run lacks.")
]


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
def continue_(
    run: options.RunName,
    cluster: "Cluster",
    steps: Annotated[
        str | None,
        Option(metavar="N", help="The new total, or +N for N more. By default, the run's total."),
    ] = None,
    checkpoint: Annotated[str, Option(metavar="WHICH", help="newest, best or a step.")] = "newest",
    name: NewName = None,
    output: NewFolder = None,
    overrides: options.Overrides = None,
    files: ProjectFiles = None,
    image: ReaderImage = None,
) -> None:
    """Train a run further: as a new job with the same spec and code, or a folder in place."""
    from rljob.cli.train.launch import NewRun
    from rljob.cli.train.origin import open_origin
    from rljob.cli.train.resume import resume

    with open_origin(run, cluster, image, files, here=bool(output)) as origin:
        resume(origin, steps, checkpoint, NewRun(name, output, overrides or []))


@command
def eval_(
    run: Annotated[
        str, Argument(metavar="RUN", help="An RLJob's name, a run's folder or URL, or a manifest.")
    ],
    cluster: "Cluster",
    checkpoint: Annotated[
        str | None, Option(metavar="WHICH", help="newest (the default), best, a step, or base.")
    ] = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="SOURCE", help="A file, folder, URL or hub id, in place of the held-out sets."
        ),
    ] = None,
    split: Annotated[str | None, Option(help="The split of a hub dataset or a folder.")] = None,
    name: NewName = None,
    output: NewFolder = None,
    overrides: options.Overrides = None,
    verify: Annotated[
        bool, Option("--verify", help="Check vLLM against a learner, on the trainer's GPUs.")
    ] = False,
    as_json: options.AsJson = False,
    files: ProjectFiles = None,
    image: ReaderImage = None,
) -> None:
    """Evaluate a checkpoint or a base model with no trainer GPU, and print the results."""
    from rljob.cli.train.evaluate import EvalOptions, evaluate
    from rljob.cli.train.launch import NewRun
    from rljob.cli.train.origin import ManifestOrigin, open_origin

    chosen = EvalOptions(checkpoint, dataset, split, verify, as_json, image)
    new = NewRun(name, output, overrides or [])
    if Path(run).suffix in (".yaml", ".yml", ".json") and not Path(run).is_dir():
        evaluate(ManifestOrigin(Path(run), cluster), chosen, new)
    else:
        with open_origin(run, cluster, image, files, here=bool(output)) as origin:
            evaluate(origin, chosen, new)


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
