"""The adapters that replicas are to serve, and their weights by digest."""

import asyncio
import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator

from rljob.api.wire import Adapter, Probe, Verification
from rljob.core.concurrency import Changes
from rljob.learner.results import Export

REMEMBERED = 32
"""More than the largest staleness: a replica that lags may still serve a recent version."""


class Publisher:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.verification: Verification | None = None
        self.recent: dict[str, Adapter] = {}
        """By name, oldest first."""
        self._pinned: dict[str, Adapter] = {}
        self._pins: Counter[str] = Counter()
        self._weights: dict[str, bytes] = {}

    @property
    def wanted(self) -> list[Adapter]:
        """Running requests need no entry here: each sidecar keeps what its own still use."""
        newest = dict(list(self.recent.items())[-1:])
        return list((self._pinned | newest).values())

    def weights(self, digest: str) -> bytes | None:
        return self._weights.get(digest)

    async def publish(self, version: int, export: Export) -> Adapter:
        adapter = await _describe(f"v{version}", version, export)
        self._weights[adapter.digest] = export.weights
        self.recent[adapter.name] = adapter
        if len(self.recent) > REMEMBERED:
            del self.recent[next(iter(self.recent))]
        self._tidy()
        return adapter

    async def publish_probes(self, base: Probe, exports: list[Export]) -> None:
        adapters = [await _describe("probe", 0, export) for export in exports]
        for adapter, export in zip(adapters, exports, strict=True):
            self._weights[adapter.digest] = export.weights
        self.verification = Verification(base=base, adapters=adapters)
        self._changes.notify()

    @contextlib.contextmanager
    def pin(self, adapter: Adapter) -> Iterator[None]:
        """Keep the newest adapter on all replicas, whatever is published after it."""
        self._pinned[adapter.name] = adapter
        self._pins[adapter.name] += 1
        try:
            yield
        finally:
            self._pins[adapter.name] -= 1
            if not self._pins[adapter.name]:
                del self._pins[adapter.name], self._pinned[adapter.name]
                self._tidy()

    def _tidy(self) -> None:
        probes = self.verification.adapters if self.verification else []
        self._weights = {a.digest: self._weights[a.digest] for a in (*probes, *self.wanted)}
        self._changes.notify()


async def _describe(prefix: str, version: int, export: Export) -> Adapter:
    digest = (await asyncio.to_thread(hashlib.sha256, export.weights)).hexdigest()
    # vLLM keys its prefix cache by the name. A resume reuses versions, but never with the digest.
    return Adapter(
        name=f"{prefix}-{digest[:16]}",
        version=version,
        digest=digest,
        size=len(export.weights),
        config=export.config,
        probe=export.probe,
    )
