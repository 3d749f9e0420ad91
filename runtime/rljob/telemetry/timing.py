"""How a group's time is shared between inference, an agent and the rewards."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rljob.core.types import Group, Request, Sampler, Transition


class Spent(NamedTuple):
    """The seconds that a group took, by what it waited for."""

    inference: float
    """Waiting for a replica or an adapter is part of it."""
    rewards: float
    """All that neither of the others has."""
    agents: float = 0
    """Waiting for a free place is part of it."""


class WaitSplitter:
    """Shares a wait for a group out between its parts.

    The least that a part has ever taken is its latency, which the batches in flight all sit out at
    once. What it takes beyond that is mostly a queue, which more batches only make longer.
    """

    def __init__(self) -> None:
        self._least = Spent(math.inf, math.inf, math.inf)

    def see(self, spent: Spent) -> None:
        self._least = Spent(*map(min, self._least, spent))

    def split(self, waited: float, spent: Spent, batches: int) -> Spent:
        weights = [
            seconds - least + least / batches
            for seconds, least in zip(spent, self._least, strict=True)
        ]
        return Spent(*(waited * weight / sum(weights) for weight in weights))


class TimedSampler:
    """A `Sampler` that times the episode which spends longest in inference.

    A group's episodes take their turns side by side, so that nearly always one of them is
    generating, even where each spends most of its time in the environment.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._first_turn = 0.0
        self._later_turns: defaultdict[int, float] = defaultdict(float)
        self._running: Counter[int] = Counter()
        self._since: dict[int, float] = {}

    @property
    def seconds(self) -> float:
        return self._first_turn + max(self._later_turns.values(), default=0)

    async def generate(self, request: Request) -> list[Transition]:
        match request.stream:
            case (episode, turn) if turn:
                return await self._later_turn(episode, request)
        since = time.monotonic()
        try:
            return await self._sampler.generate(request)
        finally:  # episodes share these
            self._first_turn = max(self._first_turn, time.monotonic() - since)

    async def _later_turn(self, episode: int, request: Request) -> list[Transition]:
        """An agent's parallel calls count once."""
        self._since.setdefault(episode, time.monotonic())
        self._running[episode] += 1
        try:
            return await self._sampler.generate(request)
        finally:
            self._running[episode] -= 1
            if not self._running[episode]:
                self._later_turns[episode] += time.monotonic() - self._since.pop(episode)

    async def parse(
        self, turn: Transition, tools: list[dict[str, Any]] | None, stop: tuple[str, ...]
    ) -> dict[str, Any]:
        return await self._sampler.parse(turn, tools, stop)


class GroupTimer:
    """Times one place in a batch, over all the prompts that are tried for it."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._samplers: list[TimedSampler] = []
        self._awaiting_weights = 0.0

    @contextlib.contextmanager
    def awaiting_weights(self) -> Iterator[None]:
        """Count as inference a wait for the replicas that comes before any request."""
        since = time.monotonic()
        yield
        self._awaiting_weights += time.monotonic() - since

    def timed(self, sampler: Sampler) -> Sampler:
        self._samplers.append(TimedSampler(sampler))
        return self._samplers[-1]

    def spent(self, group: Group) -> Spent:
        elapsed = time.monotonic() - self._since
        sampling = sum(sampler.seconds for sampler in self._samplers)
        inference = min(elapsed, self._awaiting_weights + sampling)
        agents = min(max(0, group.agent_seconds - self._samplers[-1].seconds), elapsed - inference)
        return Spent(inference, elapsed - inference - agents, agents)
