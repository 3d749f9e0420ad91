"""The adapters that replicas are to serve, and their files by digest."""

import asyncio

from rljob.api.wire import Adapter, Probe, Verification
from rljob.core.concurrency import Changes
from rljob.core.learner import Weights, WeightsFile

REMEMBERED = 32
"""More than the largest staleness: a replica that lags may still serve a recent version."""


class Publisher:
    """Owns the files of the weights that it is given, and removes each once it is not wanted."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.verification: Verification | None = None
        self.recent: dict[str, Adapter] = {}
        """By name, oldest first."""
        self._pinned: dict[str, Adapter] = {}
        self._files: list[WeightsFile] = []

    @property
    def wanted(self) -> list[Adapter]:
        """The pinned adapters and the newest. Sidecars also keep what their requests use."""
        newest = dict(list(self.recent.items())[-1:])
        return list((self._pinned | newest).values())

    def file(self, digest: str) -> WeightsFile | None:
        return next((file for file in self._files if file.digest == digest), None)

    def publish(self, version: int, weights: Weights) -> Adapter:
        adapter = self._add(f"v{version}", version, weights)
        self.recent[adapter.name] = adapter
        if len(self.recent) > REMEMBERED:
            del self.recent[next(iter(self.recent))]
        self._tidy()
        return adapter

    def publish_probes(
        self, base: Probe, probes: list[Weights], picture: Probe | None = None, *_: object
    ) -> None:
        adapters = [self._add("probe", 0, weights) for weights in probes]
        self.verification = Verification(base=base, adapters=adapters, picture=picture)
        self.changes.notify()

    def withdraw_picture(self) -> None:
        """Verify without a picture from now on."""
        if self.verification:
            self.verification = self.verification.model_copy(update={"picture": None})
            self.changes.notify()

    def pin(self, adapter: Adapter) -> None:
        """Keep the newest adapter on all replicas until `unpin`, whatever is published after it."""
        self._pinned[adapter.name] = adapter

    def unpin(self, adapter: Adapter) -> None:
        del self._pinned[adapter.name]
        self._tidy()

    def _add(self, prefix: str, version: int, weights: Weights) -> Adapter:
        (file,) = weights.files
        self._files.append(file)
        # vLLM keys its prefix cache by the name, and a resume reuses versions for other weights.
        return Adapter(
            name=f"{prefix}-{file.digest[:16]}",
            version=version,
            digest=file.digest,
            size=file.size,
            config=weights.config or {},
            probe=weights.probe,
        )

    def _tidy(self) -> None:
        probes = self.verification.adapters if self.verification else []
        kept = {self.file(adapter.digest) for adapter in (*probes, *self.wanted)}
        for file in [file for file in self._files if file not in kept]:
            self._files.remove(file)
            asyncio.get_running_loop().run_in_executor(None, file.path.unlink, True)
        self.changes.notify()
