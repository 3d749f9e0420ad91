"""What all commands share: the program, kubectl's options and the way in which errors end it."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from rljob.cli import options
from rljob.cli.options import CLUSTER_OPTIONS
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
    app.command(function.__name__.rstrip("_"), help=function.__doc__)(call)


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


def open_run(
    run: str, cluster: "Cluster", image: str | None = None
) -> "contextlib.closing[RunSource]":
    from rljob.cli.sources import find_run

    return contextlib.closing(find_run(run, cluster, image))


@contextlib.contextmanager
def open_runs(
    runs: list[str], cluster: "Cluster", image: str | None = None
) -> Iterator["list[RunSource]"]:
    """Open several runs, for `load_runs`. A sweep's name stands for all its jobs."""
    from rljob.cli.sources import find_runs

    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(s)) for s in find_runs(runs, cluster, image)]
