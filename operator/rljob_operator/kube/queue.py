"""A work queue: a key waits in it once, and one worker at a time has it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Histogram

from rljob_operator.kube.client import ApiError

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 10

PASSES = Counter("rljob_operator_reconciles", "Passes over a job, by result.", ["result"])
SUCCESS, CONFLICT, ERROR = map(PASSES.labels, ("success", "conflict", "error"))
DURATION = Histogram("rljob_operator_reconcile_duration_seconds", "The time that a pass takes.")


class WorkQueue:
    def __init__(self) -> None:
        self._ready = asyncio.Queue[str]()
        self._wanted: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    @property
    def depth(self) -> int:
        return len(self._wanted)

    def add(self, key: str) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    async def work(self, handle: Callable[[str], Awaitable[float | None]]) -> None:
        """`handle` returns the seconds until it wants the key again. Errors are retried."""
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(handle, key)
            self._busy.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # a pass that writes nothing never yields

    async def _attempt(
        self, handle: Callable[[str], Awaitable[float | None]], key: str
    ) -> float | None:
        try:
            with DURATION.time():
                delay = await handle(key)
        except ApiError as error:
            conflict = error.status == 409  # the job changed during the pass, as it often does
            (CONFLICT if conflict else ERROR).inc()
            log.log(logging.DEBUG if conflict else logging.WARNING, "%s: %s", key, error)
        except Exception:
            ERROR.inc()
            log.exception("Reconciling %s failed", key)
        else:
            SUCCESS.inc()
            self._failures.pop(key, None)
            return delay
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        return float(min(0.1 * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS))
