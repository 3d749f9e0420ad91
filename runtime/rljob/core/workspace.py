"""Imports and calls the user's code. The coordinator's own process never does."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rljob.core.errors import JobError, Reason

OURS = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class Workspace:
    """Where the user's files and extra packages lie."""

    code: Path
    packages: Path

    def enter(self, *, last: bool = False) -> None:
        """Make this process run in the code's folder, and import from the workspace.

        With `last`, the workspace cannot hide a package that the process has of its own.
        """
        os.chdir(self.code)
        at = len(sys.path) if last else 0
        sys.path[at:at] = [str(self.code), str(self.packages)]
        sys.dont_write_bytecode = True
        # For the programs that the code starts in turn.
        for name, first in (("PYTHONPATH", self.packages), ("PATH", self.packages / "bin")):
            os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))


def find(reference: str, reason: Reason, field: str, *, collections: bool = False) -> Any:
    """The callable that `module:name` means. With `collections`, a list or dict will do too."""
    name, _, path = reference.partition(":")
    if clash := _name_clash(name):
        raise JobError(reason, f"{field}: {clash}")
    try:
        found = module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and error.name == name and name.endswith(".py"):
            hint = f". Name the module, not its file: {name.removesuffix('.py')}:{path}"
        elif isinstance(error, ModuleNotFoundError) and not _name_clash(error.name or ""):
            hint = ". Add it to the job's code, or its package to code.requirements"
        raise JobError(reason, f"{field}: cannot import {name}: {explain(error)}{hint}") from None
    for part in path.split("."):
        if not hasattr(found, part):
            origin = _shorten(getattr(module, "__file__", None) or name)
            raise JobError(reason, f"{field}: {origin} does not define {path}")
        found = getattr(found, part)
    if not callable(found) and not (collections and isinstance(found, list | tuple | dict)):
        raise JobError(reason, f"{field}: {reference} is not a function or class")
    return found


def _name_clash(name: str) -> str | None:
    """Advice, if the job has a file for this module but importing it gives another module."""
    top, path = name.partition(".")[0], Path(*name.split("."))
    files = (path / "__init__.py", Path(f"{path}.py"))
    if not top or not (own := next(filter(os.path.isfile, files), None)):
        return None
    spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    ours = {Path(top).resolve(), Path(f"{top}.py").resolve()}
    if any(place and Path(place).resolve() in ours for place in places):
        return None
    return f"{own} cannot be imported, as Python has another module named `{top}`. Rename yours"


def explain(error: BaseException) -> str:
    """One line: the error, the place in the user's code that led to it, and any known cause."""
    module = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        module = error.obj.__name__
    clash = module and _name_clash(module)
    text = f"{_locate(error)}; {clash}" if clash else _locate(error)
    return text.encode(errors="replace").decode()


def _locate(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"[:400]
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({_shorten(error.filename)}, line {error.lineno})"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((OURS, "<", str(Path(os.__file__).parent / "importlib")))
    ]
    own = [frame for frame in frames if frame.filename.startswith(f"{Path.cwd()}/")]
    if not frames:
        return text
    frame = (own or frames)[-1]
    return f"{text} ({_shorten(frame.filename)}, line {frame.lineno})"


def _shorten(filename: str) -> str:
    return filename.removeprefix(f"{Path.cwd()}/").rpartition("site-packages/")[2]


def parameters(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """The names that a function takes by keyword, and whether it takes any others too."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a function written in C
        return set(), False
    named = {p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in found)


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that the function takes. A column may be in another letter case."""
    named, takes_any = parameters(function)
    folded = {key.casefold(): value for key, value in offered.items()}
    matched = {name: folded[name.casefold()] for name in named if name.casefold() in folded}
    return matched | {key: value for key, value in offered.items() if takes_any or key in named}


def check_call(
    function: Callable[..., Any], offered: Collection[str], args: Mapping[str, Any]
) -> str | None:
    """Say why a function cannot be called with those it takes of `offered`, and all of `args`."""
    if clash := next((name for name in args if name in offered), None):
        return f"cannot have an argument {clash} of yours, as it is given {', '.join(offered)}"
    try:
        inspect.signature(function).bind(**accepted(function, dict.fromkeys(offered)) | {**args})
    except TypeError as error:
        return f"cannot be called: {error}. It is given, by keyword, {', '.join(offered)}"
    return None
