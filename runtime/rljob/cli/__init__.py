"""The `rljob` command, also a kubectl plugin. Commands import lazily, to keep `--help` quick."""

import contextlib
import inspect
import io
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rljob.cli import options
from rljob.cli.options import CLUSTER_OPTIONS, JobName, ManifestPath, ReaderImage, RunName
from rljob.core.errors import ClassifiedError, Reason
from rljob.core.text import plain

if TYPE_CHECKING:
    from rljob.cli.cluster.kubectl import Cluster
    from rljob.cli.sources import RunSource

EXIT_TIMEOUT = 124

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"rljob {importlib.metadata.version('rljob')}")
        raise typer.Exit


@app.callback()
def _root(
    call: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """RL post-training of language models, from one manifest."""
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    call.default_map = {call.invoked_subcommand or "": given}  # so they may come first, too


def command(function: Callable[..., None]) -> None:
    """Add a command, with error handling. kubectl's options fill its `cluster`, if it has one."""
    own = inspect.signature(function).parameters

    def call(**given: Any) -> None:
        with _errors():
            if "cluster" in own:
                from rljob.cli.cluster.kubectl import Cluster

                given["cluster"] = Cluster(*(given.pop(one.name) for one in CLUSTER_OPTIONS))
            function(**given)

    shown: list[inspect.Parameter] = []
    for one in own.values():
        shown += CLUSTER_OPTIONS if one.name == "cluster" else [one.replace(kind=one.KEYWORD_ONLY)]
    vars(call)["__signature__"] = inspect.Signature(shown)
    app.command(function.__name__, help=function.__doc__)(call)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Print an error as one line, and exit with 2 for bad input or 1 for another failure."""
    try:
        yield
        return
    except BrokenPipeError:  # as after `| head`; typer ends quietly
        raise
    except ClassifiedError as error:
        message = f"{error.message} ({error.reason})"
        code = 2 if Reason(error.reason).blames_input else 1
        code = EXIT_TIMEOUT if error.reason == Reason.TIMEOUT else code
    except ModuleNotFoundError as error:
        message, code = f"{error}. Install rljob with its `trainer` extra", 1
    except OSError as error:
        message, code = str(error), 1
    print(plain(f"error: {' '.join(message.splitlines())}"), file=sys.stderr)
    raise typer.Exit(code)


@command
def init(folder: Annotated[Path, Argument(metavar="DIR", help="Where.")] = Path()) -> None:
    """Write a small working project: a manifest, data and a reward function."""
    from rljob.cli.commands.init import init

    init(folder)


@command
def validate(manifest: ManifestPath) -> None:
    """Check the manifest, the dataset and the reward code, with no GPU."""
    from rljob.cli.commands.validate import validate

    validate(manifest)


@command
def run(
    manifest: ManifestPath,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
) -> None:
    """Train on this computer, with no cluster. Run again, it resumes."""
    from rljob.cli.commands.run import run

    run(manifest, output)


@command
def submit(
    manifest: ManifestPath,
    cluster: "Cluster",
    name: Annotated[str | None, Option(help="In place of metadata.name.")] = None,
) -> None:
    """Ship the manifest's folder to the cluster, and apply the job."""
    from rljob.cli.commands.submit import submit

    submit(manifest, cluster, name)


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
    from rljob.cli.commands.upload import UploadOptions, upload

    nodes = options.to_labels(node_selector or [])
    upload(folder, location, cluster, UploadOptions(create, storage_class, nodes, image))


@command
def watch(run: RunName, cluster: "Cluster", image: ReaderImage = None) -> None:
    """Show a run's progress and curves until it ends."""
    from rljob.cli.commands.watch import watch

    with _source(run, cluster, image) as source:
        watch(source)


@command
def samples(
    run: RunName,
    cluster: "Cluster",
    count: Annotated[int, Option(min=1, help="How many of each.")] = 3,
    image: ReaderImage = None,
) -> None:
    """Show the best and the worst recent samples."""
    from rljob.cli.commands.watch import samples

    with _source(run, cluster, image) as source:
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
    from rljob.cli.commands.logs import PodLog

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
    from rljob.cli.commands.wait import time_limit, wait

    with time_limit(timeout), _source(run, cluster) as source:
        wait(source)


@command
def report(
    run: RunName,
    cluster: "Cluster",
    output: Annotated[Path | None, Option("--output", "-o", help="By default NAME.html.")] = None,
    image: ReaderImage = None,
) -> None:
    """Write one HTML page with a run's curves, evaluation, samples and spec."""
    from rljob.cli.commands.watch import report

    with _source(run, cluster, image) as source:
        report(source, output)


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
    base: Annotated[str | None, Option(help="With --merge: a copy of the base model.")] = None,
    dtype: Annotated[
        options.Dtype | None, Option(help="With --merge: by default the run's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="With --merge: run the model's own code here.")
    ] = False,
    image: ReaderImage = None,
) -> None:
    """Fetch a run's adapter or model, while it trains or after it has ended."""
    if not merge and (base or dtype or trust_remote_code):
        raise typer.BadParameter("--base, --dtype and --trust-remote-code need --merge")
    from rljob.cli.commands.export import MergeOptions, export

    with _source(run, cluster, image) as source:
        merging = MergeOptions(base, dtype and dtype.value, trust_remote_code) if merge else None
        export(source, output, checkpoint, merging)


def _source(
    run: str, cluster: "Cluster", image: str | None = None
) -> "contextlib.closing[RunSource]":
    from rljob.cli.sources import find_run

    return contextlib.closing(find_run(run, cluster, image))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))  # so that we tidy up
    is_plugin = sys.argv[0].endswith("kubectl-rljob")
    app(prog_name="kubectl rljob" if is_plugin else "rljob")
