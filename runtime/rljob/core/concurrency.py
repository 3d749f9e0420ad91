"""Small asyncio helpers."""

import asyncio
import concurrent.futures
import contextlib
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, NoReturn, TypeVar

A = TypeVar("A")
T = TypeVar("T")
LARGEST_BATCH = 32


class Changes:
    """Lets tasks wait for a condition on state that its owner announces changes to."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Wait for `condition` to give a true value, and return it."""
        while not (value := condition()):
            await self._event.wait()
        return value

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(condition)
        return bool(condition())


class Supervisor:
    """Runs tasks in the background, and keeps the first error for whoever awaits `failure`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None
        self._changes = Changes()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._changes.notify()

    async def failure(self) -> NoReturn:
        raise await self._changes.until(lambda: self._failure)

    async def join(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def cancel(self) -> None:
        await cancel(self._tasks)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


class Batcher(Generic[A, T]):
    """Makes one call for all that ask in the same turn of the event loop, so nobody waits for it.

    `call` gives a result for each item, or in its place an exception to raise.
    """

    def __init__(self, call: Callable[[list[A]], Awaitable[list[T | Exception]]]) -> None:
        self._call, self._tasks = call, Supervisor()
        self._open: list[tuple[A, asyncio.Future[T | Exception]]] = []

    async def __call__(self, item: A) -> T:
        if not 0 < len(self._open) < LARGEST_BATCH:
            self._open = []
            self._tasks.spawn(self._run(self._open))
        self._open.append((item, future := asyncio.get_running_loop().create_future()))
        result: T | Exception = await future
        if isinstance(result, Exception):
            raise result
        return result

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _run(self, batch: list[tuple[A, asyncio.Future[T | Exception]]]) -> None:
        if self._open is batch:
            self._open = []
        try:
            results = await self._call([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def race(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Return or raise what the first to end does, and cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)
        tasks.clear()  # else they, their error and its traceback form a cycle


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first error cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        tasks.clear()  # as in `race`
        raise


async def whole_in_thread(call: Callable[..., T], *args: object) -> T:
    """Like `to_thread`, but a cancel waits for the call, so that nothing later overtakes it."""
    task = asyncio.create_task(asyncio.to_thread(call, *args))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Like `to_thread`, but after a cancel nothing waits for the call, not even the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
