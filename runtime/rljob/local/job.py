"""A job on this computer, with the folders that it holds while it runs."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from rljob.api.spec import Spec
from rljob.api.wire import Report
from rljob.local.runner import Runner
from rljob.store.layout import PROJECT
from rljob.store.lock import lock_folder

SOCKET_ROOM = 60
"""The longest temporary folder that leaves room for our sockets, in a path of 107 bytes."""


@dataclass(frozen=True)
class LocalJob:
    spec: Spec
    code: Path
    output: Path
    project: Path | None
    """The manifest's folder. `code` may be only a temporary copy of its files."""

    def run(self, drive: Callable[[Runner], Awaitable[Report | None]]) -> Report | None:
        """Lock the run's folder, and let `drive` run the runner."""
        short = None if len(tempfile.gettempdir()) < SOCKET_ROOM else "/tmp"

        async def locked(scratch: Path) -> Report | None:
            runner = Runner(self.spec, self.code, self.output, scratch)
            with lock_folder(self.output):
                if self.project and not runner.holds_run():
                    (self.output / PROJECT).write_bytes(os.fsencode(self.project))
                return await drive(runner)

        with tempfile.TemporaryDirectory(prefix="rljob-", dir=short) as scratch:
            return asyncio.run(locked(Path(scratch)))
