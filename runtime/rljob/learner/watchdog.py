"""Notices a learner that is frozen, or far slower than it has been. Free of torch."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from rljob.core.errors import Reason, TransientError
from rljob.core.notices import Notices

TICK_SECONDS = 1.0
FROZEN_SECONDS = 20
FROZEN_AT_START_SECONDS = 120
"""Longer, since no thread runs while a large library is linked."""
GIVE_UP_SECONDS = 300
SLOW_SECONDS = 300
SLOW_FACTOR = 10
BEFORE_START = "share_gpu"
STARTING = (BEFORE_START, "start")
"""The calls that may take any time, as they import libraries and may download the model."""


@dataclass(eq=False)
class WatchedCall:
    name: str
    began: float


class Watchdog:
    """Holds LearnerStuck while the learner has no heartbeat, or a call is overdue."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._calls: list[WatchedCall] = []
        self._slowest = 0.0
        self._started = False

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        self._calls.append(call := WatchedCall(name, time.monotonic()))
        try:
            yield
        finally:
            self._calls.remove(call)
        self._started = name != BEFORE_START
        if name not in STARTING:
            self._slowest = max(self._slowest, time.monotonic() - call.began)
        self._notices.release(Reason.LEARNER_STUCK)

    async def watch(self, heartbeat: Callable[[], object]) -> NoReturn:
        """Watch until `heartbeat` has stood still for so long that only a new learner will do."""
        last, silence = heartbeat(), 0.0
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                # Counted in ticks, so that a pause of the whole computer is not held against it.
                before, last = last, heartbeat()
                silence = silence + TICK_SECONDS if last == before else 0
                if silence >= GIVE_UP_SECONDS:
                    message = f"the learner's process was frozen for {GIVE_UP_SECONDS:g} s"
                    raise TransientError(Reason.LEARNER_STUCK, message)
                if problem := self._frozen(silence) or self._overdue():
                    self._notices.hold(Reason.LEARNER_STUCK, problem)
                else:
                    self._notices.release(Reason.LEARNER_STUCK)
        finally:
            self._notices.release(Reason.LEARNER_STUCK)

    def _frozen(self, silence: float) -> str | None:
        if silence < (FROZEN_SECONDS if self._started else FROZEN_AT_START_SECONDS):
            return None
        return (
            "the learner is stuck: its process is stopped or frozen. After "
            f"{GIVE_UP_SECONDS:g} s of that, the trainer restarts from the last checkpoint"
        )

    def _overdue(self) -> str | None:
        patience = max(SLOW_SECONDS, SLOW_FACTOR * self._slowest)
        for call in self._calls:
            if call.name not in STARTING and time.monotonic() - call.began > patience:
                return (
                    f"the learner may be stuck: `{call.name}` has run for over {patience:.0f} s. "
                    "Look at its GPU and its log. A restart resumes from the last checkpoint"
                )
        return None
