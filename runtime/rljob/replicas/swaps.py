"""With full weights an engine holds one version. This says which, and when it may pause to swap."""

import contextlib
import statistics
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rljob.api.reasons import Reason
from rljob.api.wire import Adapter, Notice, ReplicaState
from rljob.replicas.publisher import Publisher
from rljob.replicas.replica import Replica

TURN_SECONDS = 10.0
SLOW_RELOAD = 200e6
"""Bytes a second. A turn lasts TURN_SECONDS, and the time that such a reload takes."""
VERIFYING_TURNS = 10
"""The turn to be verified lasts as long as this many: it spans two swaps, a check and a fetch."""
MOST_FAILURES = 8
"""A replica whose requests fail this often in a row, some five seconds, holds no version back."""
IDLE_SECONDS = 30.0
"""The only replica leaves a pinned version while its evaluation has asked for nothing this long.
That may be waiting for an agent's or an environment's place, which a training episode holds."""


class SwapTurn(NamedTuple):
    """A replica's leave to swap."""

    version: str
    deadline: float
    """From then on the others do not wait for it."""
    verifying: bool
    """Whether it is for the model with noise. It then lasts until the replica serves again."""


class SwapPlanner:
    """About half the replicas stay on the oldest pinned version, and at most half pause at once."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._holders: set[str] = set()
        """Who stays behind. They are chosen before a pin, so that none overshoots it."""
        self._turns: dict[str, SwapTurn] = {}
        self._outrun: set[str] = set()
        """Who is to fetch the version that the publisher keeps."""
        self._failing: set[str] = set()
        self._evaluating, self._idle_since = 0, time.monotonic()
        self.usual_pause = 0.0
        """The median of the seconds that the ready replicas' last swaps took."""

    def target(self, name: str) -> Adapter:
        """The version that a replica is to serve."""
        if self.holds_back(name):
            return self._publisher.wanted[0]
        kept = self._publisher.kept
        return kept if kept and name in self._outrun else self._publisher.wanted[-1]

    def holds_back(self, name: str, version: int | None = None) -> bool:
        """Whether an evaluation keeps a replica from this version, by default the newest."""
        if name not in self._holders:
            return False
        version = self._publisher.wanted[-1].version if version is None else version
        return self._publisher.wanted[0].version < version

    def holdup(self, ready: list[str]) -> Notice | None:
        """Say so if an evaluation holds back all of these replicas that work."""
        ready = [name for name in ready if name not in self._failing]
        if not ready or not all(map(self.holds_back, ready)):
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

    def update(self, replicas: Collection[Replica]) -> None:
        """Choose holders and grant turns, and announce any change."""
        if not self._publisher.full_weights:
            return
        before = self._holders, self._outrun, self._turns
        states = [replica.state for replica in replicas]
        self._failing = {one.state.name for one in replicas if one.failures >= MOST_FAILURES}
        ready = [state for state in states if state.state == "Ready" or self._verifying(state)]
        working = [state for state in ready if state.name not in self._failing]
        self._holders = self._choose_holders(working or ready or states)
        self._outrun = self._keep_for_outrun(states)
        self._turns = self._grant_turns(ready)
        self.usual_pause = statistics.median_low([one.pause_seconds or 0 for one in ready] or [0])
        if (self._holders, self._outrun, self._turns) != before:
            self._publisher.changes.notify()

    def _verifying(self, state: ReplicaState) -> bool:
        """Whether it has left service on its turn to be verified, and is still expected back."""
        if state.state != "Starting" or not (turn := self._turns.get(state.name)):
            return False
        return turn.verifying and time.monotonic() < turn.deadline

    def _keep_for_outrun(self, states: Collection[ReplicaState]) -> set[str]:
        """Have one version kept until the replicas that training outruns serve it."""
        model = self._publisher.kept or self._publisher.wanted[-1]
        outrun = {one.name for one in states if is_outrun(one) and model.name not in one.adapters}
        self._publisher.keep(model if outrun else None)
        return outrun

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

    def _grant_turns(self, ready: list[ReplicaState]) -> dict[str, SwapTurn]:
        now = time.monotonic()
        turns = {
            state.name: turn
            for state in ready
            if (turn := self._turns.get(state.name))
            and (turn.version == state.staged or state.state == "Starting")
        }
        free = _half(ready) - sum(now < turn.deadline for turn in turns.values())
        waiting = [state for state in ready if state.name not in turns]
        for state in sorted(waiting, key=self._version):  # so that none starves
            if free > 0 and (turn := self._turn_for(state, now)):
                turns[state.name], free = turn, free - 1
        return turns

    def _turn_for(self, state: ReplicaState, now: float) -> SwapTurn | None:
        """A turn for what it has staged, if that is wanted or lies on the way there."""
        model, verification = self.target(state.name), self._publisher.verification
        seconds = TURN_SECONDS + model.size / SLOW_RELOAD
        if verification and verification.model and state.staged == verification.model.name:
            return SwapTurn(
                verification.model.name, now + VERIFYING_TURNS * seconds, verifying=True
            )
        staged = self._publisher.named(state.staged or "")
        if staged and (
            staged.name == model.name or self._version(state) < staged.version < model.version
        ):
            return SwapTurn(staged.name, now + seconds, verifying=False)
        return None

    def _version(self, state: ReplicaState) -> int:
        known = filter(None, map(self._publisher.named, state.adapters))
        return max((model.version for model in known), default=-1)


def is_outrun(state: ReplicaState) -> bool:
    """Whether it says that new versions come faster than it fetches them."""
    return state.problem is not None and state.problem.reason == Reason.REPLICA_OUTRUN


def _half(replicas: Collection[ReplicaState]) -> int:
    return max(1, len(replicas) // 2)
