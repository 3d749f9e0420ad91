"""Where the user's code runs: beside the coordinator, or in another of the trainer's pods."""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from rljob.core.pool import Line, Worker, load_worker
from rljob.core.process import HEADER, ChildDied
from rljob.task.code.workspace import Workspace


class Site:
    """This computer. `sockets` is a private folder with a short path."""

    def __init__(self, workspace: Workspace, sockets: str) -> None:
        self.workspace, self.sockets = workspace, sockets
        self._numbers = itertools.count()

    async def start(self, module: str) -> Worker:
        return await Worker.start(module)

    async def connect(self, address: str) -> Line:
        return EpisodeLine(*await asyncio.open_unix_connection(address, limit=1 << 24))

    async def load(self, module: str, *args: Any) -> Worker:
        """Start a worker, and call its `load` with `args` and the workspace."""
        return await load_worker(module, *args, self.workspace, start=self.start)

    def new_address(self) -> str:
        return f"{self.sockets}/{next(self._numbers)}"


ShareWorkspace = Callable[[Workspace], Awaitable[list[Site]]]
"""Copies a workspace to the trainer's other pods, and returns them."""


class EpisodeLine:
    """A connection to the process that holds environments."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def call(self, method: str, *args: Any) -> Any:
        try:
            self._writer.write(pickle.dumps((method, args)))
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ChildDied from None

    async def kill(self) -> None:
        self._writer.close()
