"""The asyncio helpers."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from rljob.core.concurrency import race, together


@pytest.mark.parametrize("run", [race, lambda *coroutines: together(coroutines)])
async def test_what_a_failure_held_is_freed_without_the_cycle_collector(run):
    async def fail(held):
        raise ConnectionError

    held = set()
    alive = weakref.ref(held)
    gc.disable()
    try:
        with contextlib.suppress(ConnectionError):
            await run(fail(held), asyncio.Event().wait())
        del held
        await asyncio.sleep(0)  # the loop lets go of the callback that woke us
        assert alive() is None
    finally:
        gc.enable()
