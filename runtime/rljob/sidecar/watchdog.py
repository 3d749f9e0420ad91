"""Notices a vLLM that has died, restarted or frozen."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import NoReturn

from rljob.core.errors import JobError
from rljob.sidecar.engine import Engine, EngineDown

SLOWEST_LOAD = 10_000_000
"""The bytes a second that vLLM must load an adapter at. It makes no token meanwhile."""


async def watch(
    engine: Engine, adapters: Callable[[], Collection[str]], stall_seconds: float
) -> NoReturn:
    """Watch vLLM until it fails, and raise EngineDown. Its /health does not show a freeze.

    `adapters` gives the names of those that it should have.
    """
    frozen = EngineDown(f"vLLM has made no progress for {stall_seconds:.0f} s")
    answered, tokens, progressed = engine.answered, 0.0, time.monotonic()
    while True:
        try:
            async with asyncio.timeout(stall_seconds):
                loaded = set(adapters())
                listed = await engine.adapters()
                if loaded.intersection(adapters()) - listed:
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
