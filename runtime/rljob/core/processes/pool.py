"""A pool of worker processes, any of which may hang or crash without harming the others."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, Generic

from rljob.core.concurrency import Supervisor, together
from rljob.core.errors import ClassifiedError
from rljob.core.processes.rpc import P, ProcessLost, R, Remote, T, deadline
from rljob.core.retry import retrying

LEAST_PATIENCE = 0.25
STARTS = 5
"""How often a process is started, if it is killed from outside each time before it is ready."""

Starter = Callable[[], Awaitable[Remote[T]]]
"""Starts a worker, in one of the trainer's pods."""


@dataclass(eq=False)
class Worker(Generic[T]):
    remote: Remote[T]
    starter: Starter[T]
    users: int = 0
    retired: bool = False
    """It has died or hung. It gets no more users, and ends when its last one leaves."""


class WorkerPool(Generic[T]):
    """Starts with one worker from each starter, and grows on demand up to `limit`.

    By default each user has a worker to itself. The pool then grows only once a user has waited for
    as long as a start takes, so quick work never pays for a second import of heavy code. With
    `crowd`, users share workers, and the pool grows once each worker has that many.
    """

    def __init__(self, limit: int, *, crowd: int = 0, call_seconds: float | None = None) -> None:
        self._limit, self.crowd, self._call_seconds = limit, crowd, call_seconds
        self._workers: list[Worker[T]] = []
        self._pending: Counter[Starter[T]] = Counter()
        """Starts that are under way or have failed, so that the other starters get their turn."""
        self._waiting: deque[tuple[float, asyncio.Future[Worker[T]]]] = deque()
        self._patience = LEAST_PATIENCE
        self._background = Supervisor()
        self._grower: asyncio.Task[None] | None = None

    @property
    def live(self) -> list[Worker[T]]:
        return [worker for worker in self._workers if not worker.retired]

    async def start(self, starters: Sequence[Starter[T]]) -> None:
        self._starters, began = starters[: self._limit], time.monotonic()
        await together(self._add() for _ in self._starters)
        self._patience = max(LEAST_PATIENCE, time.monotonic() - began)

    async def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call any worker. The pool's `call_seconds` count from when one takes the call."""
        worker = await self.acquire()

        async def run() -> R:
            try:
                async with deadline(self._call_seconds):
                    return await worker.remote.call(method, *args, **kwargs)
            except ProcessLost:
                worker.retired = True
                await worker.remote.close()
                raise
            finally:
                self.release(worker)

        # The call outlives a cancelled caller, so that its worker is still timed and given back.
        return await asyncio.shield(self._background.spawn(run()))

    async def call_or_retry(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Like `call`, with up to three tries, as a worker may have been killed."""
        return await retrying(tries=3)(self.call)(method, *args, **kwargs)

    async def acquire(self) -> Worker[T]:
        """Wait for the least busy worker, which the caller must `release`."""
        waiter: asyncio.Future[Worker[T]] = asyncio.get_running_loop().create_future()
        self._waiting.append((time.monotonic(), waiter))
        self._dispatch()
        if (self._waiting or self._shortfall()) and (not self._grower or self._grower.done()):
            self._grower = self._background.spawn(self._grow())
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self.release(waiter.result())
            raise

    def release(self, worker: Worker[T]) -> None:
        worker.users -= 1
        if worker.retired and not worker.users:
            self._background.spawn(self._remove(worker))
        self._dispatch()

    async def close(self) -> None:
        for _, waiter in self._waiting:
            waiter.cancel()
        await self._background.cancel()
        await asyncio.gather(*map(self._remove, self._workers))

    def _dispatch(self) -> None:
        """Hand workers to those who wait, in their order."""
        while self._waiting:
            worker = min(self.live, key=lambda worker: worker.users, default=None)
            if not worker or (worker.users and not self.crowd):
                return
            if not (waiter := self._waiting.popleft()[1]).done():
                worker.users += 1
                waiter.set_result(worker)

    def _shortfall(self) -> int:
        """How many workers to start now."""
        live = self.live
        if self.crowd:
            crowded = all(worker.users >= self.crowd for worker in live)
            return int(len(live) < (self._limit if crowded else len(self._starters)))
        if not self._waiting or (live and time.monotonic() - self._waiting[0][0] < self._patience):
            return 0
        return min(max(len(live), 1), len(self._waiting), self._limit - len(live))

    async def _grow(self) -> None:
        while True:
            await asyncio.gather(*(self._add_or_fail() for _ in range(self._shortfall())))
            if not self._waiting:
                return
            await asyncio.sleep(0.05)

    async def _add(self) -> None:
        shares = self._pending + Counter(worker.starter for worker in self.live)
        starter = min(self._starters, key=shares.__getitem__)
        self._pending[starter] += 1
        self._workers.append(Worker(await _started(starter), starter))
        self._pending[starter] -= 1
        self._dispatch()

    async def _add_or_fail(self) -> None:
        """Add a worker. If that fails and there is none left, those who wait get the error."""
        try:
            await self._add()
        except (ClassifiedError, OSError) as error:
            if self.live:
                await asyncio.sleep(self._patience)
            while self._waiting and not self.live:
                if not (waiter := self._waiting.popleft()[1]).done():
                    waiter.set_exception(ProcessLost(f"its process did not start again: {error}"))

    async def _remove(self, worker: Worker[T]) -> None:
        await worker.remote.close()
        self._workers = [other for other in self._workers if other is not worker]


async def _started(starter: Starter[T]) -> Remote[T]:
    for _ in range(STARTS - 1):
        try:
            return await starter()
        except ProcessLost as loss:
            if not loss.killed:
                raise
    return await starter()
