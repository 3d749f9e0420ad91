"""The `rljob` command, which kubectl also finds as its plugin. Commands import what they need."""

import contextlib
import io
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rljob.cli import options
from rljob.cli.options import (
    JobName,
    Kubeconfig,
    KubeContext,
    ManifestPath,
    Namespace,
    ReaderImage,
    RunName,
)
from rljob.core.errors import ClassifiedError, Reason
from rljob.view.text import plain

if TYPE_CHECKING:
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
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """RL post-training of language models, from one manifest."""
    given = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
    call.default_map = {call.invoked_subcommand or "": given}  # so they may come first, too


@app.command()
def init(folder: Annotated[Path, Argument(metavar="DIR", help="Where.")] = Path()) -> None:
    """Write a small working project: a manifest, data and a reward function."""
    with _errors():
        from rljob.cli.commands.init import init

        init(folder)


@app.command()
def validate(manifest: ManifestPath) -> None:
    """Check the manifest, the dataset and the reward code, with no GPU."""
    with _errors():
        from rljob.cli.commands.validate import validate

        validate(manifest)


@app.command()
def run(
    manifest: ManifestPath,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
) -> None:
    """Train on this computer, with no cluster. Run again, it resumes."""
    with _errors():
        from rljob.cli.commands.run import run

        run(manifest, output)


@app.command()
def submit(
    manifest: ManifestPath,
    name: Annotated[str | None, Option(help="In place of metadata.name.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Ship the manifest's folder to the cluster, and apply the job."""
    with _errors():
        from rljob.cli.cluster.kubectl import Cluster
        from rljob.cli.commands.submit import submit

        submit(manifest, Cluster(namespace, context, kubeconfig), name)


@app.command()
def watch(
    run: RunName,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    image: ReaderImage = None,
) -> None:
    """Show a run's progress and curves until it ends."""
    with _errors(), _source(run, namespace, context, kubeconfig, image) as source:
        from rljob.cli.commands.watch import watch

        watch(source)


@app.command()
def samples(
    run: RunName,
    count: Annotated[int, Option(min=1, help="How many of each.")] = 3,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    image: ReaderImage = None,
) -> None:
    """Show the best and the worst recent samples."""
    with _errors(), _source(run, namespace, context, kubeconfig, image) as source:
        from rljob.cli.commands.watch import samples

        samples(source, count)


@app.command()
def logs(
    job: JobName,
    role: Annotated[options.PodRole, Option(help="Whose log.")] = options.PodRole.trainer,
    index: Annotated[int, Option(min=0, help="Which replica or worker.")] = 0,
    container: Annotated[str | None, Option("--container", "-c", help="Such as sidecar.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    previous: Annotated[bool, Option("--previous", "-p", help="Before its restart.")] = False,
    tail: Annotated[int, Option(min=-1, help="Only the last lines; -1 is all.")] = -1,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the log of a job's trainer, or of another of its containers."""
    with _errors():
        from rljob.cli.cluster.kubectl import Cluster
        from rljob.cli.commands.logs import Log

        cluster = Cluster(namespace, context, kubeconfig)
        Log(cluster, role, index, container, follow, previous, tail).show(job)


@app.command()
def wait(
    run: RunName,
    timeout: Annotated[
        float | None, Option(parser=options.seconds_in, metavar="TIME", help="Such as 90s or 2h.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Wait for a run's end. Exit with 0 on success, 1 on failure, 124 on a timeout."""
    with _errors():
        from rljob.cli.commands.wait import time_limit, wait

        with time_limit(timeout), _source(run, namespace, context, kubeconfig, None) as source:
            wait(source)


@app.command()
def report(
    run: RunName,
    output: Annotated[Path | None, Option("--output", "-o", help="By default NAME.html.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    image: ReaderImage = None,
) -> None:
    """Write one HTML page with a run's curves, evaluation, samples and spec."""
    with _errors(), _source(run, namespace, context, kubeconfig, image) as source:
        from rljob.cli.commands.watch import report

        report(source, output)


@app.command()
def export(
    run: RunName,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default NAME-adapter, or NAME-merged.")
    ] = None,
    checkpoint: Annotated[
        str | None, Option(help="newest, best or a step, in place of the final adapter.")
    ] = None,
    merge: Annotated[bool, Option("--merge", help="Write a whole model, with tokenizer.")] = False,
    base: Annotated[str | None, Option(help="With --merge: a copy of the base model.")] = None,
    dtype: Annotated[
        options.Dtype | None, Option(help="With --merge: by default the run's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="With --merge: run the model's own code here.")
    ] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
    image: ReaderImage = None,
) -> None:
    """Fetch a run's adapter, while it trains or after it has ended."""
    if not merge and (base or dtype or trust_remote_code):
        raise typer.BadParameter("--base, --dtype and --trust-remote-code need --merge")
    with _errors(), _source(run, namespace, context, kubeconfig, image) as source:
        from rljob.cli.commands.export import Merging, export

        merging = Merging(base, dtype and dtype.value, trust_remote_code) if merge else None
        export(source, output, checkpoint, merging)


def _source(
    run: str, namespace: str | None, context: str | None, kubeconfig: Path | None, image: str | None
) -> "contextlib.AbstractContextManager[RunSource]":
    from rljob.cli.cluster.kubectl import Cluster
    from rljob.cli.sources import open_source

    return open_source(run, Cluster(namespace, context, kubeconfig), image)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    """Exit with 2 for bad input and 1 for any other failure. Commands import inside this."""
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))  # so that we tidy up
    is_plugin = sys.argv[0].endswith("kubectl-rljob")
    app(prog_name="kubectl rljob" if is_plugin else "rljob")
