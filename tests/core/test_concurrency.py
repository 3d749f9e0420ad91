"""The asyncio helpers."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from rljob.core.concurrency import Batcher, race, together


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


async def test_a_batcher_joins_those_who_ask_at_once_and_gives_each_its_own_result():
    batches = []

    async def halves(numbers):
        batches.append(len(numbers))
        if -1 in numbers:
            raise OSError("for all")
        return [ValueError(number) if number % 2 else number // 2 for number in numbers]

    halve = Batcher(halves)
    gone, *calls = (asyncio.create_task(halve(number)) for number in range(-2, 40) if number != -1)
    await asyncio.sleep(0)
    gone.cancel()
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert results[::2] == list(range(20)) and [one.args for one in results[1:4:2]] == [(1,), (3,)]
    assert await halve(4) == 2 and batches == [32, 9, 1]
    failures = await asyncio.gather(halve(2), halve(-1), return_exceptions=True)
    assert list(map(str, failures)) == ["for all"] * 2
