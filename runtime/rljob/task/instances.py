"""Environments, as the event loop sees them."""

import asyncio
import contextlib
import itertools
import pickle
import shutil
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.channel import HEADER, ChildDied, ChildError
from rljob.concurrency import cancel
from rljob.task.pool import Worker, WorkerLost, load_worker
from rljob.task.usercode import Workspace

CROWD = 64
"""Another process starts once each holds this many episodes."""
CLOSE_SECONDS = 5


class EnvironmentFailed(Exception):
    pass


@dataclass(eq=False)
class Host:
    worker: Worker
    address: str
    episodes: int = 0
    retired: bool = False
    """It died, or holds a hung thread. It takes no more episodes, and ends with its last."""


class Hosts:
    def __init__(self, spec: Spec, workspace: Workspace) -> None:
        assert spec.environment
        self.settings = spec.environment
        self._spec, self._workspace = spec, workspace
        # A socket's path holds only about 100 bytes.
        short = len(tempfile.gettempdir()) < 70
        self._folder = tempfile.mkdtemp(prefix="rljob-", dir=None if short else "/tmp")
        self._numbers = itertools.count()
        self._hosts: list[Host] = []
        self._starting: asyncio.Task[str | None] | None = None
        self._endings: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        try:
            await self._add()
        except WorkerLost as loss:
            raise loss.blame("InvalidEnvironment", "environment.factory: loading it") from None

    async def close(self) -> None:
        await cancel(filter(None, [self._starting]))
        await asyncio.gather(*self._endings, *map(self._end, self._hosts))
        self._hosts.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def join(self) -> Host:
        """The least busy process. The caller must `leave` it."""
        while True:
            live = [host for host in self._hosts if not host.retired]
            best = min(live, key=lambda host: host.episodes, default=None)
            crowded = best is None or (
                best.episodes >= CROWD and len(live) < self.settings.processes
            )
            if crowded and (self._starting is None or self._starting.done()):
                self._starting = asyncio.create_task(self._try_to_add())
            if best:
                best.episodes += 1
                return best
            if self._starting and (problem := await asyncio.shield(self._starting)):
                raise EnvironmentFailed(f"its process did not start again: {problem}")

    def leave(self, host: Host) -> None:
        host.episodes -= 1
        if host.retired and not host.episodes and host in self._hosts:
            self._hosts.remove(host)
            self._endings.add(ending := asyncio.create_task(host.worker.kill()))
            ending.add_done_callback(self._endings.discard)

    async def _add(self) -> None:
        address = f"{self._folder}/{next(self._numbers)}"
        worker = await load_worker("rljob.task.host", self._spec, self._workspace, address)
        self._hosts.append(Host(worker, address))

    async def _try_to_add(self) -> str | None:
        try:
            await self._add()
        except (JobError, WorkerLost, ChildDied, ChildError, OSError) as error:
            return str(error)
        return None

    async def _end(self, host: Host) -> None:
        if not host.retired:
            with contextlib.suppress(WorkerLost):
                await host.worker.call("drain", seconds=CLOSE_SECONDS)
        await host.worker.kill()


class Instance:
    """One episode's environment. Hanging up closes it."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._seconds_left = float(hosts.settings.timeout_seconds)
        self._host: Host | None = None
        self._line: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, *args: Any) -> Any:
        reader, writer = self._line or await self._connect()
        assert self._host
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds_left):
                writer.write(pickle.dumps((method, args)))
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                result, problem = pickle.loads(await reader.readexactly(size))
        except TimeoutError:
            self._host.retired = True
            limit = self._hosts.settings.timeout_seconds
            problem = f"{method} used up environment.timeoutSeconds ({limit})"
        except (asyncio.IncompleteReadError, ConnectionError):
            self._host.retired = True
            problem = f"its process died during {method}"
        self._seconds_left -= time.monotonic() - began
        if problem:
            raise EnvironmentFailed(problem)
        return result

    def close(self) -> None:
        if self._line:
            self._line[1].close()
        if self._host:
            self._hosts.leave(self._host)
        self._line = self._host = None

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        for _ in range(self._hosts.settings.processes + 1):
            self._host = await self._hosts.join()
            try:
                self._line = await asyncio.open_unix_connection(self._host.address, limit=1 << 24)
                return self._line
            except OSError as error:  # it died while idle
                self._host.retired, problem = True, str(error)
                self.close()
        raise EnvironmentFailed(f"its process cannot be reached: {problem}")
