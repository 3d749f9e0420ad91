"""Lets episodes take turns at a server that holds only so many sessions."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable

from rljob.core.concurrency import Changes
from rljob.task.environments.failures import NoSession

PAUSE_SECONDS = 1.0
"""After a refusal, a further session is not asked for until this has passed."""
PATIENCE_SECONDS = 10.0
"""A server that leaves us without any session for this long counts as away."""


class Capacity:
    """A queue for sessions, whose limit falls with each refusal and rises while there is none.

    The server's own figure would not do: others may hold sessions, and a Service may have several
    servers behind it.
    """

    def __init__(self) -> None:
        self._limit = 1
        self._admitted = 0
        """The episodes that have a session, or are asking for one."""
        self._newcomers, self._returning = asyncio.Lock(), asyncio.Lock()
        self._changes = Changes()
        self._refusal, self._refused_at = "", -math.inf
        self._away_since = math.inf

    @contextlib.asynccontextmanager
    async def session(self, begin: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Hold a place, once `begin` has got a session. Raises NoSession if the server is away."""
        queue = self._newcomers
        while True:
            await self._admit(queue)
            try:
                if await self._ask(begin):
                    yield
                    return
            finally:
                self._admitted -= 1
                self._changes.notify()
            queue = self._returning  # it keeps its place at the front

    async def _admit(self, queue: asyncio.Lock) -> None:
        def has_room() -> bool:
            is_next = queue is self._returning or not self._returning.locked()
            return is_next and self._admitted < self._limit

        def is_decided() -> bool:
            return has_room() or self._is_away()

        try:
            async with queue:
                while not has_room():
                    if self._is_away():
                        raise NoSession(self._refusal)
                    if not await self._changes.within(PAUSE_SECONDS, is_decided):
                        self._try_one_more()
                self._admitted += 1
        finally:
            self._changes.notify()

    async def _ask(self, begin: Callable[[], Awaitable[None]]) -> bool:
        try:
            await begin()
        except NoSession as refusal:
            self._limit -= 1
            self._refusal, self._refused_at = str(refusal), _now()
            if self._admitted == 1:
                self._away_since = min(self._away_since, _now())
            return False
        self._away_since = math.inf
        if self._newcomers.locked() or self._returning.locked():
            self._try_one_more()
        return True

    def _try_one_more(self) -> None:
        if not self._is_pausing():
            self._limit += 1
            self._changes.notify()

    def _is_pausing(self) -> bool:
        return _now() < self._refused_at + PAUSE_SECONDS

    def _is_away(self) -> bool:
        has_lasted = self._refused_at >= self._away_since + PATIENCE_SECONDS
        return has_lasted and self._is_pausing() and not self._admitted


def _now() -> float:
    return asyncio.get_running_loop().time()
