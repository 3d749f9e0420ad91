"""When a busy vLLM counts as frozen, by a clock that the watchdog's own pauses move."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from rljob.api.wire import Adapter
from rljob.core.concurrency import race
from rljob.sidecar import watchdog
from rljob.sidecar.engine import Engine, EngineDown

STALL_SECONDS, TICK = 300, 50


@pytest.mark.parametrize("load_seconds", [0, 1000])
async def test_a_large_adapter_earns_time_for_its_load(rig, monkeypatch, tmp_path, load_seconds):
    now = 0

    async def sleep(_):
        nonlocal now
        now += TICK

    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(watchdog, "asyncio", SimpleNamespace(sleep=sleep, timeout=asyncio.timeout))
    server = await rig.engine()
    server.awake.clear()  # so the load never ends
    size = load_seconds * watchdog.SLOWEST_LOAD
    adapter = Adapter(name="a", version=1, digest="0" * 64, size=size, config={})
    async with contextlib.AsyncExitStack() as stack:
        engine = Engine(server.address)
        stack.push_async_callback(engine.close)
        with pytest.raises(EngineDown, match="no progress"):
            await race(engine.load(adapter, tmp_path), watchdog.watch(engine, tuple, STALL_SECONDS))
    assert now == STALL_SECONDS + load_seconds + TICK
