"""Loads the user's agent, and runs it in an episode's process."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import inspect
import json
import os
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

MODEL = "policy"
NO_KEY = "not-an-episode"
INPUT, RESULT = "input", "result"
"""Files beside an episode's folder."""


class Unusable(Exception):
    """The agent cannot be run at all."""


class LoadedAgent:
    """A function is imported once, here. Each episode then begins as a copy of this process.

    If the user's own modules read the key on import, as one that makes a client does, each episode
    imports them again. The packages that they use stay loaded.
    """

    def __init__(self, setup: dict[str, Any], gateway: str) -> None:
        self.command: list[str] | None = setup["command"]
        self._reference, self._args = setup["function"], setup["args"]
        # A client that is made too early must reach us, and not OpenAI with the job's own key.
        os.environ.update(OPENAI_BASE_URL=f"{gateway}/v1", OPENAI_API_BASE=f"{gateway}/v1")
        os.environ.update(OPENAI_API_KEY=NO_KEY, OPENAI_MODEL=MODEL)
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send OpenAI our keys
        os.environ["PYTHONUNBUFFERED"] = "1"  # or a hung agent's last words would be lost
        direct = [
            os.environ.get("no_proxy") or os.environ.get("NO_PROXY"),
            urlsplit(gateway).hostname,
        ]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))
        os.chdir(setup["folder"])
        folder = Path.cwd()
        if not self.command:
            with _key_readers() as readers:
                self._function = _load(self._reference, self._args)
            own = _own_modules(self._reference, folder)
            self._keyless = own if readers.intersection(own) else []
        elif not shutil.which(self.command[0]):
            raise Unusable(f"agent.command: there is no program {self.command[0]} to run")

    def run(self, key: str, given: dict[str, Any], files: Path) -> None:
        """Play an episode in this process."""
        os.environ["OPENAI_API_KEY"] = key
        (files / INPUT).write_text(json.dumps(given["row"]) + "\n" if self.command else "")
        os.dup2(os.open(files / INPUT, os.O_RDONLY), 0)
        (files / INPUT).unlink()  # or the model's code could find the row's answer there
        if self.command:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            os.execvp(self.command[0], self.command)
        if "numpy.random" in sys.modules:  # unlike `random`, it would repeat in every copy
            sys.modules["numpy.random"].seed()
        if self._keyless:
            for name in self._keyless:
                del sys.modules[name]
            self._function = _find(self._reference)
        ours = {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": key, "model": MODEL}
        result = self._function(**_accepted(self._function, {**given, **ours, **self._args}))
        if inspect.isawaitable(result):
            result = asyncio.run(_wait(result))
        (files / RESULT).write_text(json.dumps(result, default=_plain, skipkeys=True))


def _load(reference: str, args: dict[str, Any]) -> Callable[..., Any]:
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    sys.dont_write_bytecode = True
    try:
        function = _find(reference)
        signature = inspect.signature(function)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        hint = ". Add its package to agent.requirements" if isinstance(error, ImportError) else ""
        problem = f"{type(error).__name__}: {error}"
        raise Unusable(f"agent.function: cannot load {reference}: {problem:.600}{hint}") from None
    offered = dict.fromkeys(("prompt", "row", "base_url", "api_key", "model"))
    try:
        signature.bind(**{**_accepted(function, offered), **args})
    except TypeError as error:
        given = f"It is given, by keyword, {', '.join(offered)} and agent.args"
        raise Unusable(f"agent.function: {reference}: {error}. {given}") from None
    return function


def _find(reference: str) -> Callable[..., Any]:
    module, _, path = reference.partition(":")
    function: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    return function  # type: ignore[no-any-return]


@contextlib.contextmanager
def _key_readers() -> Iterator[set[str]]:
    """Collect the names of the modules whose own top level leads to a read of the key."""
    readers: set[str] = set()
    decode = os.environ.decodevalue

    def noting(raw: str) -> str:
        if (value := decode(raw)) == NO_KEY:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            importing = (frame for frame in frames if frame.f_code.co_name == "<module>")
            readers.update(frame.f_globals.get("__name__", "") for frame in islice(importing, 1))
        return value

    os.environ.decodevalue = noting
    try:
        yield readers
    finally:
        os.environ.decodevalue = decode


def _own_modules(reference: str, folder: Path) -> list[str]:
    """The loaded modules of the function's package, and of all others in the agent's folder."""

    def package(name: str) -> str:
        return name.partition(":")[0].partition(".")[0]

    # Not getattr, which makes a lazy module load.
    files = {
        name: inspect.getattr_static(one, "__file__", None) for name, one in sys.modules.items()
    }
    own = [name for name, file in files.items() if folder in Path(str(file)).parents]
    packages = set(map(package, [reference, *own]))
    return [name for name in files if package(name) in packages]


def _accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(function).parameters
    if any(one.kind is one.VAR_KEYWORD for one in taken.values()):
        return offered
    return {name: value for name, value in offered.items() if name in taken}


async def _wait(result: Any) -> Any:
    return await result


def _plain(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return float(value)
    return repr(value)
