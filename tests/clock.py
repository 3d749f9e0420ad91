"""A clock that skips ahead whenever the event loop has nothing to do."""

import asyncio
import time

TICK = 1e-5
"""What each reading adds, so that no interval is zero and a busy loop still sees time pass."""


class FakeClock:
    """Stands in for `time.monotonic`, for tests whose parts are all in one event loop.

    Sleeps and timeouts cost no real time, and a busy machine adds none. Sockets on loopback are
    ready as soon as they are written to, so skipping ahead never overtakes a message. While a
    thread works, or once `real` is set for the sake of a child process, time passes as it does.
    """

    def __init__(self, monkeypatch):
        loop = asyncio.get_running_loop()
        self.real, self._threads = False, set()
        self._now, self._monotonic = time.monotonic(), time.monotonic
        self._select, self._run_in_executor = loop._selector.select, loop.run_in_executor
        monkeypatch.setattr(time, "monotonic", self._read)
        monkeypatch.setattr(loop._selector, "select", self._wait)
        monkeypatch.setattr(loop, "run_in_executor", self._run_in_thread)

    def _read(self):
        self._now += TICK
        return self._now

    def _run_in_thread(self, *args):
        self._threads.add(future := self._run_in_executor(*args))
        future.add_done_callback(self._threads.discard)
        return future

    def _wait(self, timeout):
        if self.real or self._threads or timeout is None:
            began = self._monotonic()
            ready = self._select(timeout)
            self._now += self._monotonic() - began
        elif not (ready := self._select(0)):
            self._now += timeout
        return ready
