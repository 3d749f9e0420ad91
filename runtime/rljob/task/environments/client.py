"""Environments in their worker processes, as the event loop calls them."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Concatenate
from weakref import WeakKeyDictionary

from rljob.api.reasons import Reason
from rljob.api.task import EnvironmentSettings
from rljob.core.concurrency import Supervisor
from rljob.core.processes.pool import Worker, WorkerPool
from rljob.core.processes.rpc import P, ProcessLost, R, Remote, deadline
from rljob.task.code.sites import Site, blaming_user_code
from rljob.task.environments.failures import EnvironmentFailed
from rljob.task.environments.worker import EnvironmentWorker, HostedEpisode

log = logging.getLogger(__name__)
CROWD = 64
"""Another process starts once each holds this many episodes."""
CLOSE_SECONDS = 5

Placement = tuple[Worker[EnvironmentWorker], Remote[HostedEpisode]]
"""An episode's process, and the connection to its environment there."""


class OnMainThread(Remote[HostedEpisode]):
    """An episode that shares its process's main thread with the others there."""

    _numbers = itertools.count()

    def __init__(self, worker: Worker[EnvironmentWorker], turn: asyncio.Lock, seconds: int) -> None:
        self._worker, self._turn, self._seconds = worker, turn, seconds
        self._number = next(self._numbers)

    async def exchange(self, request: bytes) -> bytes:
        return await self._worker.remote.call(EnvironmentWorker.answer, self._number, request)

    async def in_turn(self, call: Callable[[], Awaitable[R]]) -> R:
        """Wait for the thread, and make the call. It outlives a cancelled caller."""

        async def run() -> R:
            async with self._turn:
                try:
                    return await call()
                finally:
                    if self._worker.retired:  # the thread may never be free again
                        await self._worker.remote.close()

        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(task)

    async def close(self) -> None:
        async def end() -> None:
            try:
                async with deadline(self._seconds):
                    await self._worker.remote.call(EnvironmentWorker.end, self._number)
            except ProcessLost:
                self._worker.retired = True

        await self.in_turn(end)


class EnvironmentPool:
    """The processes that hold environments."""

    def __init__(self, settings: EnvironmentSettings, copies_wanted: bool) -> None:
        self.settings, self._copies_wanted = settings, copies_wanted
        self._pool = WorkerPool[EnvironmentWorker](settings.processes, crowd=CROWD)
        self._addresses: WeakKeyDictionary[object, tuple[Site, str]] = WeakKeyDictionary()
        self._closing = Supervisor()
        self._turns: WeakKeyDictionary[object, asyncio.Lock] | None = None
        """For each process's main thread, once episodes run there."""

    async def start(self, sites: list[Site]) -> None:
        """Start a process at each site that is to have any. The first is this computer."""
        sites = sites if self.settings.spread else sites[:1]
        with blaming_user_code(Reason.INVALID_ENVIRONMENT, "environment.factory: loading it"):
            await self._pool.start([partial(self._start_worker, site) for site in sites])

    async def close(self) -> None:
        await self._closing.join()
        await asyncio.gather(*map(_drain, self._pool.live))
        await self._pool.close()

    def use_main_threads(self) -> None:
        """Run later episodes on the main threads, where signals work."""
        if self._turns is None:
            log.warning(
                "the environment uses signals, so each of its processes makes one call at a time. "
                "If that is too slow, raise environment.processes"
            )
            self._turns, self._pool.crowd = WeakKeyDictionary(), 1

    async def acquire(self) -> Placement:
        """Begin an episode in the least busy process."""
        for _ in range(self.settings.processes + 1):
            worker = await self._pool.acquire()
            if self._turns is not None:
                turn = self._turns.setdefault(worker.remote, asyncio.Lock())
                return worker, OnMainThread(worker, turn, self.settings.timeout_seconds)
            site, address = self._addresses[worker.remote]
            try:
                return worker, await site.connect(address)
            except BaseException as error:
                worker.retired |= isinstance(error, OSError)  # it died while idle
                self._pool.release(worker)
                if not isinstance(error, OSError):
                    raise
                problem = str(error)
        raise ProcessLost(f"its process cannot be reached: {problem}")

    def release(self, placement: Placement) -> None:
        self._closing.spawn(placement[1].close())
        self._pool.release(placement[0])

    async def _start_worker(self, site: Site) -> Remote[EnvironmentWorker]:
        address = site.new_address()
        remote = await site.start(
            EnvironmentWorker, self.settings, site.workspace, address, self._copies_wanted
        )
        self._addresses[remote] = site, address
        return remote


async def _drain(worker: Worker[EnvironmentWorker]) -> None:
    with contextlib.suppress(ProcessLost):
        async with deadline(CLOSE_SECONDS):
            await worker.remote.call(EnvironmentWorker.drain)


class EpisodeClient:
    """One episode's environment, whose calls share `environment.timeoutSeconds`."""

    def __init__(self, pool: EnvironmentPool) -> None:
        self._pool = pool
        self._seconds_left = float(pool.settings.timeout_seconds)
        self._placement: Placement | None = None

    async def call(
        self, method: Callable[Concatenate[HostedEpisode, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        try:
            worker, episode = self._placement = self._placement or await self._pool.acquire()
        except ProcessLost as loss:
            raise EnvironmentFailed(loss.message) from None

        async def timed() -> R:
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._seconds_left):
                    return await episode.call(method, *args, **kwargs)
            except TimeoutError:
                limit = self._pool.settings.timeout_seconds
                problem = f"{method.__name__} used up environment.timeoutSeconds ({limit})"
            except ProcessLost:
                problem = f"its process died during {method.__name__}"
            finally:
                self._seconds_left -= time.monotonic() - began
            worker.retired = True  # it is dead, or holds a hung thread
            raise EnvironmentFailed(problem)

        return await (episode.in_turn(timed) if isinstance(episode, OnMainThread) else timed())

    def close(self) -> None:
        """Close the connection, and with it the environment. A later call begins afresh."""
        if self._placement:
            self._pool.release(self._placement)
        self._placement, self._seconds_left = None, float(self._pool.settings.timeout_seconds)
