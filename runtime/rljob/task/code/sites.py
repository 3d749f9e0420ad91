"""Where the user's code runs: beside the coordinator, or in another of the trainer's pods."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from rljob.core.errors import JobError, Reason
from rljob.core.processes.process import Process
from rljob.core.processes.rpc import Connection, P, ProcessLost, Remote, T, deadline
from rljob.core.workspace import Workspace

START_SECONDS = 600


class Site:
    """A place to start worker processes. This class starts them on this computer."""

    def __init__(self, workspace: Workspace, sockets: str) -> None:
        self.workspace = workspace
        self.sockets = sockets  # a private folder with a short path
        self._numbers = itertools.count()

    async def start(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Remote[T]:
        """Start a worker that serves `factory(*args, **kwargs)`."""
        async with deadline(START_SECONDS):
            return await (await self.spawn(factory.__module__)).construct(factory, *args, **kwargs)

    async def spawn(self, name: str) -> Remote[Any]:
        return await Process.spawn(name)

    async def connect(self, address: str) -> Remote[Any]:
        return Connection(*await asyncio.open_unix_connection(address, limit=1 << 24))

    def new_address(self) -> str:
        return f"{self.sockets}/{next(self._numbers)}"


ShareWorkspace = Callable[[Workspace], Awaitable[list[Site]]]
"""Copies a workspace to the trainer's other pods, and returns them."""


@contextlib.contextmanager
def blaming_user_code(reason: Reason, doing: str) -> Iterator[None]:
    """Fail the job if a starting worker is lost, unless it was killed from outside."""
    try:
        yield
    except ProcessLost as loss:
        message = f"{doing} failed: {loss}"
        if loss.killed:
            raise ProcessLost(message, killed=True) from None
        raise JobError(reason, message) from None
