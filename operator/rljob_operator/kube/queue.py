"""The work queue, with its metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Histogram

from rljob_operator.kube.client import ApiError

log = logging.getLogger(__name__)

Handler = Callable[[str], Awaitable[float | None]]
"""Works on a key, and returns the seconds until it wants the key again."""

MAX_BACKOFF_SECONDS = 10
PASSES = Counter("rljob_operator_reconciles", "Passes over a job, by result.", ["result"])
SUCCESS, CONFLICT, ERROR = map(PASSES.labels, ("success", "conflict", "error"))
DURATION = Histogram("rljob_operator_reconcile_duration_seconds", "The time that a pass takes.")


class WorkQueue:
    """Hands keys to workers. A key waits in it once, and one worker at a time has it."""

    def __init__(self) -> None:
        self.waiting: set[str] = set()
        self._ready = asyncio.Queue[str]()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def add(self, key: str) -> None:
        if key not in self.waiting and key not in self._busy:
            self._ready.put_nowait(key)
        self.waiting.add(key)

    async def work(self, handle: Handler) -> None:
        """Runs one worker. A key that fails is tried again, with back-off."""
        while True:
            key = await self._ready.get()
            self.waiting.discard(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._try(handle, key)
            self._busy.discard(key)
            if key in self.waiting:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # a pass that writes nothing never yields

    async def _try(self, handle: Handler, key: str) -> float | None:
        try:
            with DURATION.time():
                delay = await handle(key)
        except ApiError as error:
            conflict = error.status == 409  # the object changed during the pass, as it often does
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
