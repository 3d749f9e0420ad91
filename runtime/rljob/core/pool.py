"""Worker processes that may hang or crash without harming anything but the call they were on."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from rljob.api.errors import JobError
from rljob.core.concurrency import cancel, together
from rljob.core.process import Child, ChildDied, ChildError

LOAD_SECONDS = 600
LEAST_PATIENCE = 0.25


class WorkerLost(Exception):
    """The call hung or its process died. The message says which."""

    def blame(self, reason: str, doing: str) -> Exception:
        """While a task starts, the user's code is at fault, unless it was killed from outside."""
        message = f"{doing} failed: {self}"
        return WorkerLost(message) if "SIGKILL" in str(self) else JobError(reason, message)


class Line(Protocol):
    """Calls into another process. They raise ChildDied once it has gone."""

    async def call(self, method: str, *args: Any) -> Any: ...

    async def kill(self) -> None: ...


@dataclass(frozen=True)
class Worker:
    """A child that leads a process group, so that what user code started ends with it."""

    child: Line

    @classmethod
    async def start(cls, module: str) -> Self:
        return cls(await Child.start(module, leads=True))

    async def call(self, method: str, *args: Any, seconds: float | None = None) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await self.child.call(method, *args)
        except TimeoutError:
            raise WorkerLost(f"no answer within {seconds:g} s") from None
        except ChildDied as death:
            raise WorkerLost(f"its process died ({death})") from None

    async def kill(self) -> None:
        await self.child.kill()


async def load_worker(
    module: str, *args: Any, start: Callable[[str], Awaitable[Worker]] = Worker.start
) -> Worker:
    """Start a worker and call its `load`."""
    worker = await start(module)
    try:
        await worker.call("load", *args, seconds=LOAD_SECONDS)
    except BaseException:
        await worker.kill()
        raise
    return worker


Source = Callable[[], Awaitable[Worker]]
"""Starts and loads a worker, in one of the trainer's pods."""


class WorkerPool:
    """Gives each call a process to itself.

    It starts with one process of each source, and adds more only once a call has waited for as long
    as a start takes: quick work never pays for a second import of heavy code.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._workers: dict[Worker, Source] = {}
        self._shares: Counter[Source] = Counter()
        """A failed start stays counted, so that the other sources get their turn."""
        self._idle: list[Worker] = []
        self._waiting: deque[tuple[float, asyncio.Future[Worker]]] = deque()
        self._patience = LEAST_PATIENCE
        self._tasks: set[asyncio.Task[Any]] = set()
        self._grower: asyncio.Task[None] | None = None

    async def start(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        began = time.monotonic()
        await together(self._add() for _ in sources[: self._limit])
        self._patience = max(LEAST_PATIENCE, time.monotonic() - began)

    async def call(self, method: str, *args: Any, seconds: float | None = None) -> Any:
        """`seconds` counts from when a process takes the call."""
        worker = self._idle.pop() if self._idle else await self._wait()
        # The call outlives a cancelled caller, so that its worker is still timed and given back.
        return await asyncio.shield(self._spawn(self._run(worker, method, args, seconds)))

    async def close(self) -> None:
        for _, waiter in self._waiting:
            waiter.cancel()
        await cancel(self._tasks)
        await asyncio.gather(*(worker.kill() for worker in self._workers))
        self._workers.clear()
        self._idle.clear()

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _run(
        self, worker: Worker, method: str, args: tuple[Any, ...], seconds: float | None
    ) -> Any:
        try:
            return await worker.call(method, *args, seconds=seconds)
        except WorkerLost:
            await worker.kill()
            self._shares[self._workers.pop(worker)] -= 1
            raise
        finally:
            if worker in self._workers:
                self._release(worker)

    async def _wait(self) -> Worker:
        waiter: asyncio.Future[Worker] = asyncio.get_running_loop().create_future()
        self._waiting.append((time.monotonic(), waiter))
        if self._grower is None or self._grower.done():
            self._grower = self._spawn(self._grow())
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self._release(waiter.result())
            raise

    def _release(self, worker: Worker) -> None:
        while self._waiting:
            _, waiter = self._waiting.popleft()
            if not waiter.done():
                waiter.set_result(worker)
                return
        self._idle.append(worker)

    async def _add(self) -> None:
        source = min(self._sources, key=self._shares.__getitem__)
        self._shares[source] += 1
        worker = await source()
        self._workers[worker] = source
        self._release(worker)

    async def _grow(self) -> None:
        while self._waiting:
            size = len(self._workers)
            overdue = time.monotonic() - self._waiting[0][0] > self._patience
            if size == 0 or (overdue and size < self._limit):
                count = min(max(size, 1), len(self._waiting), self._limit - size)
                await asyncio.gather(*(self._add_or_fail() for _ in range(count)))
            await asyncio.sleep(0.05)

    async def _add_or_fail(self) -> None:
        try:
            await self._add()
        except (JobError, WorkerLost, ChildDied, ChildError, OSError) as error:
            if self._workers:
                await asyncio.sleep(self._patience)
            while self._waiting and not self._workers:
                _, waiter = self._waiting.popleft()
                if not waiter.done():
                    waiter.set_exception(WorkerLost(f"its process did not start again: {error}"))
