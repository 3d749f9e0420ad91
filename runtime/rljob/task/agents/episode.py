"""One episode as the gateway sees it: its key, its limits and its client's retries."""

import asyncio
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from rljob.api.agent import Agent
from rljob.core.concurrency import Supervisor
from rljob.task.agents.apis.base import ApiAnswer, Call, Refused
from rljob.task.agents.calls import Calls, ContextFull, Sampled

LEAST_SLEEP_SECONDS = 0.1


class TooManyCalls(Refused):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the episode has used up agent.maxCalls ({limit})", "max_calls_exceeded")


LIMITS = (TooManyCalls, ContextFull)


@dataclass
class Pending:
    """A call that may be asked for more than once."""

    result: asyncio.Task[Sampled | Refused]
    after: Refused | None
    """The refusal that stood when it began. Its answer undoes only that one."""
    listeners: int = 0
    delivered: bool = False

    @property
    def abandoned(self) -> bool:
        return not (self.listeners or self.delivered)


class AgentEpisode:
    def __init__(self, settings: Agent, calls: Calls) -> None:
        self.key = f"sk-{secrets.token_hex(24)}"
        self.tree = calls.tree
        self.refusal: Refused | None = None
        """The last one, unless a later call was answered."""
        self._settings, self._calls = settings, calls
        self._pending: defaultdict[bytes, list[Pending]] = defaultdict(list)
        self._tasks = Supervisor()
        self._spent, self._since = 0.0, time.monotonic()
        self._count = self._busy = 0

    @property
    def at_limit(self) -> bool:
        return isinstance(self.refusal, LIMITS)

    async def answer(self, call: Call, identity: bytes, *, retry: bool) -> ApiAnswer:
        """Answer a call. A `retry`, or a repeat of an abandoned call, gets that one's answer."""
        pending = self._repeated(identity, retry) or self._begin(call, identity)
        pending.listeners += 1
        try:
            await asyncio.wait([pending.result])
        finally:
            pending.listeners -= 1
        if pending.result.cancelled() or pending.result.exception():
            raise Refused("the episode has ended", "episode_ended")
        result, first, pending.delivered = pending.result.result(), not pending.delivered, True
        if isinstance(result, Refused):
            raise self.refuse(result)
        if pending.after is self.refusal:
            self.refusal = None
        if first:
            result.keep()
        return result.answer

    def refuse(self, refusal: Refused) -> Refused:
        """Note a refusal. One for a limit outlasts any other kind."""
        if not self.at_limit or isinstance(refusal, LIMITS):
            self.refusal = refusal
        return refusal

    def _repeated(self, identity: bytes, retry: bool) -> Pending | None:
        earlier = self._pending.get(identity, [])
        waiting = [one for one in earlier if not one.delivered]
        last = (waiting or earlier)[-1] if retry and earlier else None
        return next((one for one in waiting if one.abandoned), last)

    def _begin(self, call: Call, identity: bytes) -> Pending:
        if self._count + call.n > self._settings.max_calls:
            raise self.refuse(TooManyCalls(self._settings.max_calls))
        self._count += call.n
        pending = Pending(self._tasks.spawn(self._sample(call)), self.refusal)
        self._pending[identity].append(pending)
        return pending

    async def _sample(self, call: Call) -> Sampled | Refused:
        self._spent, self._busy = self._seconds(), self._busy + 1
        try:
            return await self._calls.sample(call)
        except Refused as refusal:
            return refusal
        finally:
            self._since, self._busy = time.monotonic(), self._busy - 1

    def _seconds(self) -> float:
        """The agent's own time so far. The clock stops while it waits for us."""
        return self._spent + (0 if self._busy else time.monotonic() - self._since)

    async def timeout(self) -> None:
        """Start the clock, and return once the agent has used up its time."""
        self._spent, self._since = 0, time.monotonic()
        while (left := self._settings.timeout_seconds - self._seconds()) > 0:
            await asyncio.sleep(max(left, LEAST_SLEEP_SECONDS))

    async def failure(self) -> NoReturn:
        """Raise what the sampler has raised for any call, which is no fault of the agent's."""
        await self._tasks.failure()

    async def close(self) -> None:
        await self._tasks.cancel()
