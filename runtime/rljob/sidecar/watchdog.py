"""Notices a vLLM that has died, restarted or frozen."""

import asyncio
import time
from typing import NoReturn

from rljob.core.errors import JobError
from rljob.sidecar.engine import Engine, EngineDown
from rljob.sidecar.store import AdapterStore

SLOWEST_LOAD = 10_000_000
"""Bytes a second. vLLM makes no token while it loads an adapter, so a large one earns time."""


async def watch(engine: Engine, store: AdapterStore, stall_seconds: float) -> NoReturn:
    """Raise EngineDown. vLLM's own /health stays 200 while its engine core is frozen."""
    frozen = EngineDown(f"vLLM has made no progress for {stall_seconds:.0f} s")
    answered, tokens, progressed = engine.answered, 0.0, time.monotonic()
    while True:
        try:
            async with asyncio.timeout(stall_seconds):
                loaded = store.loaded
                listed = await engine.adapters()
                if (loaded & store.loaded) - listed:
                    raise EngineDown("vLLM has restarted and lost its adapters")
                if not engine.running or engine.answered != answered:
                    answered, progressed = engine.answered, time.monotonic()
                elif time.monotonic() - progressed > stall_seconds / 4:
                    before, tokens = tokens, await engine.tokens_done()
                    if tokens != before:
                        progressed = time.monotonic()
        except TimeoutError:
            raise frozen from None
        except JobError as refusal:
            raise EngineDown(refusal.message) from None
        loading = engine.loading / SLOWEST_LOAD
        if engine.answered == answered and time.monotonic() - progressed > stall_seconds + loading:
            raise frozen
        await asyncio.sleep(min(1, stall_seconds / 10))
