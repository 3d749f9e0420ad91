"""With full weights an engine holds one version. This says which, and when it may pause to swap."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rljob.api.reasons import Reason
from rljob.api.wire import Adapter, Notice, ReplicaState
from rljob.replicas.publisher import Publisher

TURN_SECONDS = 10.0
SLOW_RELOAD = 200e6
"""Bytes a second. A turn lasts TURN_SECONDS, and the time that such a reload takes."""
IDLE_SECONDS = 30.0
"""The only replica leaves a pinned version while its evaluation has asked for nothing this long.
That may be waiting for an agent's or an environment's place, which a training episode holds."""


class Turn(NamedTuple):
    """A replica's leave to swap."""

    version: str
    deadline: float
    """From then on the others do not wait for it."""


class SwapPlanner:
    """About half the replicas stay on the oldest pinned version, and at most half pause at once."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._holders: set[str] = set()
        """Who stays behind. They are chosen before a pin, so that none overshoots it."""
        self._turns: dict[str, Turn] = {}
        self._evaluating, self._idle_since = 0, time.monotonic()

    def target(self, name: str) -> Adapter:
        """The version that a replica is to serve."""
        return self._publisher.wanted[0 if name in self._holders else -1]

    def holds_back(self, name: str, version: int | None = None) -> bool:
        """Whether an evaluation keeps a replica from this version, by default the newest."""
        if name not in self._holders:
            return False
        version = self._publisher.wanted[-1].version if version is None else version
        return self.target(name).version < version

    def holdup(self, ready: list[str]) -> Notice | None:
        """Say so if an evaluation holds back all these replicas, of which there are some."""
        if not all(map(self.holds_back, ready)):
            return None
        message = f"the only replica stays on step {self.target(ready[0]).version} to evaluate it"
        return Notice(reason=Reason.EVALUATING, message=message)

    def turn(self, name: str) -> str | None:
        return turn.version if (turn := self._turns.get(name)) else None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Note that an evaluation waits for an answer."""
        self._evaluating += 1
        try:
            yield
        finally:
            self._evaluating -= 1
            self._idle_since = time.monotonic()

    def update(self, states: Collection[ReplicaState]) -> None:
        """Choose holders and grant turns, and announce any change."""
        if not self._publisher.full_weights:
            return
        before = self._holders, self._turns
        ready = [state for state in states if state.state == "Ready"]
        self._holders = self._choose_holders(ready or states)
        self._turns = self._grant_turns(ready)
        if (self._holders, self._turns) != before:
            self._publisher.changes.notify()

    def _choose_holders(self, states: Collection[ReplicaState]) -> set[str]:
        oldest, *later = self._publisher.wanted
        if self._evaluating or not later:
            self._idle_since = time.monotonic()
        if len(states) == 1 and time.monotonic() - self._idle_since > IDLE_SECONDS:
            return set()

        def unfit(state: ReplicaState) -> tuple[bool, ...]:
            lacks = oldest.name not in state.adapters
            return lacks, lacks and bool(state.problem), state.name not in self._holders

        return {state.name for state in sorted(states, key=unfit)[: _half(states)]}

    def _grant_turns(self, ready: list[ReplicaState]) -> dict[str, Turn]:
        now = time.monotonic()
        turns = {
            state.name: turn
            for state in ready
            if (turn := self._turns.get(state.name)) and turn.version == state.staged
        }
        free = _half(ready) - sum(now < turn.deadline for turn in turns.values())
        waiting = [
            state
            for state in ready
            if state.name not in turns and state.staged == self.target(state.name).name
        ]
        for state in sorted(waiting, key=self._version)[: max(free, 0)]:  # so that none starves
            model = self.target(state.name)
            turns[state.name] = Turn(model.name, now + TURN_SECONDS + model.size / SLOW_RELOAD)
        return turns

    def _version(self, state: ReplicaState) -> int:
        known = filter(None, map(self._publisher.named, state.adapters))
        return max((model.version for model in known), default=-1)


def _half(replicas: Collection[ReplicaState]) -> int:
    return max(1, len(replicas) // 2)
