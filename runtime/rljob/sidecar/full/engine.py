"""A client for a vLLM whose weights are replaced, through its development routes."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rljob.api.wire import Adapter
from rljob.core.errors import JobError, Reason
from rljob.sidecar.engine import Engine


class SwappingEngine(Engine):
    """vLLM holds one version, and labels the tokens that it samples with that version's name."""

    _label = ""
    _changing = False

    async def adapters(self) -> set[str]:
        """Its label. vLLM is not asked during a swap, as it cannot answer while it reloads."""
        if self._changing:
            return {self._label}
        label = msgspec.json.decode(await self._call("GET", "/weight_info"))["weight_version"]
        return {self._label if self._changing else label}

    async def reset(self) -> None:
        """End all requests, and any pause that an unfinished swap has left."""
        try:
            await self._call("POST", "/pause?mode=abort")
        except JobError as refusal:
            message = f"{refusal}. Full weights need vLLM 0.35 or later, in its development mode"
            raise JobError(refusal.reason, message) from None
        await self._call("POST", "/resume")

    async def swap(self, model: Adapter, folder: Path) -> float:
        """Load the shards in `folder`, and return the seconds for which vLLM stood still.

        Running requests go on, with their caches computed again. After an error it stays paused.
        """
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        with self._change(model.size):
            began = time.monotonic()
            await self._call("POST", "/pause?mode=keep&clear_cache=true")
            try:
                await self._call("POST", "/collective_rpc", reload, once=True)
            except JobError as refusal:
                message = f"cannot load {model.name}: {refusal}. Its log has the cause"
                raise JobError(Reason.ENGINE_REFUSED, message) from None
            await self._call("POST", "/update_weight_version", {"new_version": model.name})
            await self._call("POST", "/resume")
            self._label = model.name
        return time.monotonic() - began

    async def relabel(self, model: Adapter) -> None:
        """Give the weights that it has the name of an equal version, which needs no pause."""
        with self._change(0):
            await self._call("POST", "/update_weight_version", {"new_version": model.name})
            self._label = model.name

    @contextlib.contextmanager
    def _change(self, size: int) -> Iterator[None]:
        self._changing, self.loading = True, size
        try:
            with self._counted():
                yield
        finally:
            self._changing, self.loading = False, 0
