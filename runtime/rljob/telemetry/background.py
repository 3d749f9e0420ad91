"""Stores a checkpoint of full weights while later steps are trained and recorded."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from rljob.telemetry.checkpointer import Checkpointer, Snapshot


class BackgroundCheckpoints:
    """Has room for one checkpoint, from `reserve` until it is stored or has failed."""

    def __init__(self, checkpointer: Checkpointer, on_stored: Callable[[], None]) -> None:
        self._checkpointer, self._on_stored = checkpointer, on_stored
        self._queue: asyncio.Queue[Snapshot] = asyncio.Queue()
        self._free = asyncio.Event()
        self._free.set()
        self.storing = False

    async def until_free(self) -> None:
        await self._free.wait()

    def reserve(self) -> None:
        self._free.clear()

    async def put(self, snapshot: Snapshot) -> None:
        """Take the checkpoint that was reserved for. No later step may have been recorded yet."""
        if await self._checkpointer.add_history(snapshot):
            self._queue.put_nowait(snapshot)
        else:
            self._free.set()

    async def run(self) -> NoReturn:
        while True:
            snapshot = await self._queue.get()
            self.storing = True
            if await self._checkpointer.store(snapshot):
                self._on_stored()
            self.storing = False
            self._free.set()
