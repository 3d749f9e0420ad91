"""Says where each replica fetches an adapter: the first few from us, the rest from each other.

Each round of copies triples the replicas that have the adapter.
"""

import asyncio
import contextlib
import functools
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from rljob.api.limits import MIB
from rljob.api.reasons import Reason
from rljob.api.wire import POLL_SECONDS, Referral
from rljob.core.notices import Notices
from rljob.replicas.pool import ReplicaPool
from rljob.replicas.publisher import Publisher

COPIES = 4
"""Of each adapter, from the coordinator. It sends more only when no peer can."""
UPLOADS = 2
"""From one peer at a time."""
MOST_FAILED = 4
"""When this many peers have failed to pass an adapter on, we stop asking them to."""
PATIENCE_SECONDS = 10.0
SLOWER = 8
"""A peer gets PATIENCE_SECONDS, and this many times what a copy from the coordinator took."""
UNKNOWN_PACE = 50 * MIB
"""Bytes a second, until we have sent a copy."""
SHUNNED = 10
"""A peer that fails is left out for this many times the time that it wasted."""

WeightsSource = Referral | Literal["Coordinator"]


@dataclass
class Distribution:
    """How far one adapter has spread among the replicas."""

    copies: int = 0
    expected: dict[str, float] = field(default_factory=dict)
    """Those who got one, and until when we wait for each to report that it has the adapter."""
    seconds: list[float] = field(default_factory=list)
    """What each whole copy from the coordinator took."""
    failed: set[str] = field(default_factory=set)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Replicas wait in line, so a change among them wakes only the first."""


@dataclass
class Transfer:
    """An adapter on its way from one replica to another."""

    digest: str
    peer: str
    deadline: float
    """A replica may stop without a word, and must not hold its source for ever."""
    began: float = field(default_factory=time.monotonic)


class Fanout:
    """Chooses sources from the replicas' own reports, so a new coordinator knows them at once."""

    def __init__(self, pool: ReplicaPool, publisher: Publisher, notices: Notices) -> None:
        self._replicas, self._changes = pool.replicas, pool.changes
        self._publisher, self._notices = publisher, notices
        self._distributions: defaultdict[str, Distribution] = defaultdict(Distribution)
        self._transfers: dict[str, Transfer] = {}
        """By receiver. Each fetches one adapter at a time."""
        self._shunned_until: dict[str, float] = {}

    async def source(self, name: str, digest: str, failed: str) -> WeightsSource:
        """Wait for a free source. `failed` is the peer that the replica has just given up on."""
        if last := self._transfers.pop(name, None):
            if last.peer == failed:
                self._shun(last)
            self._changes.notify()
        for unwanted in [one for one in self._distributions if not self._publisher.file(one)]:
            del self._distributions[unwanted]
        distribution = self._distributions[digest]
        distribution.expected.pop(name, None)
        choose = functools.partial(self._choose, name, digest, distribution)
        async with distribution.turn:
            while not (source := choose()):
                await self._changes.within(0.5, choose)  # deadlines pass unannounced
        if isinstance(source, Referral):
            deadline = time.monotonic() + source.seconds + POLL_SECONDS
            self._transfers[name] = Transfer(digest, source.peer, deadline)
        return source

    @contextlib.contextmanager
    def sending(self, name: str, digest: str) -> Iterator[None]:
        """Count a copy from the coordinator. No await may come between `source` and this."""
        distribution, began = self._distributions[digest], time.monotonic()
        distribution.copies += 1
        distribution.expected[name] = math.inf
        try:
            yield
        finally:
            distribution.expected.pop(name, None)
        distribution.seconds.append(time.monotonic() - began)
        distribution.expected[name] = time.monotonic() + PATIENCE_SECONDS

    def _choose(self, name: str, digest: str, distribution: Distribution) -> WeightsSource | None:
        if (file := self._publisher.file(digest)) is None:
            return "Coordinator"  # which says that it is no longer wanted
        known = name in self._replicas  # else we would never hear that it has finished
        if distribution.copies < COPIES or len(distribution.failed) >= MOST_FAILED or not known:
            return "Coordinator"
        now = time.monotonic()
        peers = {
            other: replica.state
            for other, replica in self._replicas.items()
            if other != name
            and other not in distribution.failed
            and replica.state.state != "Draining"
            and self._shunned_until.get(other, 0) <= now
        }
        holders = [other for other, state in peers.items() if digest in state.digests]
        if not holders:
            coming = any(
                other in peers and now < until for other, until in distribution.expected.items()
            )
            return None if coming else "Coordinator"
        uploads = Counter(
            transfer.peer
            for to, transfer in self._transfers.items()
            if (receiver := self._replicas.get(to))
            and transfer.digest not in receiver.state.digests
            and now < transfer.deadline
        )
        if uploads[peer := min(holders, key=uploads.__getitem__)] >= UPLOADS:
            return None
        usual = statistics.median(distribution.seconds or [file.size / UNKNOWN_PACE])
        return Referral(peer=peer, url=peers[peer].url, seconds=PATIENCE_SECONDS + SLOWER * usual)

    def _shun(self, transfer: Transfer) -> None:
        peer, now = transfer.peer, time.monotonic()
        holder = self._replicas.get(peer)
        if self._publisher.full_weights and holder and transfer.digest not in holder.state.digests:
            return  # it has patched that shard since
        self._shunned_until[peer] = now + SHUNNED * (now - transfer.began)
        # Once an adapter is unwanted, its holders are right to have removed it.
        if self._publisher.file(transfer.digest) is None:
            return
        failed = self._distributions[transfer.digest].failed
        failed.add(peer)
        if len(failed) >= MOST_FAILED:
            self._notices.warn(
                Reason.PEERS_FAILING,
                f"{', '.join(sorted(failed))} failed to pass an adapter on, so the trainer sent it "
                "itself. If syncs stay slow, check that inference pods can reach each other",
            )
