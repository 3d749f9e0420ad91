"""Environments, as the event loop sees them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.core.concurrency import cancel, together
from rljob.core.pool import Line, Worker, WorkerLost
from rljob.core.process import ChildDied, ChildError
from rljob.task.code.sites import Site

CROWD = 64
"""Another process starts once each holds this many episodes."""
CLOSE_SECONDS = 5


class EnvironmentFailed(Exception):
    pass


@dataclass(eq=False)
class Host:
    site: Site
    worker: Worker
    address: str
    episodes: int = 0
    retired: bool = False
    """It died, or holds a hung thread. It takes no more episodes, and ends with its last."""


class Hosts:
    def __init__(self, spec: Spec) -> None:
        assert spec.environment
        self.settings = spec.environment
        self._spec = spec
        self._tries: Counter[Site] = Counter()
        """Starts that are under way or have failed, so that other sites get their turn."""
        self._hosts: list[Host] = []
        self._starting: asyncio.Task[str | None] | None = None
        self._endings: set[asyncio.Future[None]] = set()

    async def start(self, sites: list[Site]) -> None:
        """The first site is this computer."""
        self._sites = sites[: self.settings.processes if self.settings.spread else 1]
        try:
            await together(self._add() for _ in self._sites)
        except WorkerLost as loss:
            raise loss.blame("InvalidEnvironment", "environment.factory: loading it") from None

    async def close(self) -> None:
        await cancel(filter(None, [self._starting]))
        await asyncio.gather(*self._endings, *map(self._end, self._hosts))
        self._hosts.clear()

    async def join(self) -> Host:
        """The least busy process. The caller must `leave` it."""
        while True:
            live = [host for host in self._hosts if not host.retired]
            best = min(live, key=lambda host: host.episodes, default=None)
            crowded = (
                best is None
                or len(live) < len(self._sites)
                or (best.episodes >= CROWD and len(live) < self.settings.processes)
            )
            if crowded and (self._starting is None or self._starting.done()):
                self._starting = asyncio.create_task(self._try_to_add())
            if best:
                best.episodes += 1
                return best
            if self._starting and (problem := await asyncio.shield(self._starting)):
                raise EnvironmentFailed(f"its process did not start again: {problem}")

    def leave(self, host: Host, line: Line | None) -> None:
        if line:
            self._in_background(line.kill())
        host.episodes -= 1
        if host.retired and not host.episodes and host in self._hosts:
            self._hosts.remove(host)
            self._in_background(host.worker.kill())

    def _in_background(self, work: Awaitable[None]) -> None:
        self._endings.add(ending := asyncio.ensure_future(work))
        ending.add_done_callback(self._endings.discard)

    async def _add(self) -> None:
        shares = self._tries + Counter(host.site for host in self._hosts if not host.retired)
        site = min(self._sites, key=shares.__getitem__)
        self._tries[site] += 1
        address = site.new_address()
        worker = await site.load("rljob.task.environments.worker", self._spec, address)
        self._tries[site] -= 1
        self._hosts.append(Host(site, worker, address))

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
        self._line: Line | None = None

    async def call(self, method: str, *args: Any) -> Any:
        line = self._line or await self._connect()
        assert self._host
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds_left):
                result, problem = await line.call(method, *args)
        except TimeoutError:
            self._host.retired = True
            limit = self._hosts.settings.timeout_seconds
            problem = f"{method} used up environment.timeoutSeconds ({limit})"
        except ChildDied:
            self._host.retired = True
            problem = f"its process died during {method}"
        self._seconds_left -= time.monotonic() - began
        if problem:
            raise EnvironmentFailed(problem)
        return result

    def close(self) -> None:
        if self._host:
            self._hosts.leave(self._host, self._line)
        self._line = self._host = None

    async def _connect(self) -> Line:
        for _ in range(self._hosts.settings.processes + 1):
            self._host = await self._hosts.join()
            try:
                self._line = await self._host.site.connect(self._host.address)
                return self._line
            except OSError as error:  # it died while idle
                self._host.retired, problem = True, str(error)
                self.close()
        raise EnvironmentFailed(f"its process cannot be reached: {problem}")
