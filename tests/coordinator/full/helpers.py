"""Runs of full weights, whose steps a test lets through one by one."""

import asyncio

from tests.fakes import model
from tests.rig import until
from tests.sidecar.test_metrics import scrape

SHARD_BYTES = len(model.shard(model.KINDS[0], {}))
MODEL_BYTES = SHARD_BYTES * len(model.KINDS)


def stepped(rig, **options):
    """Start a trainer that makes no step after its `limit`."""
    trainer = rig.trainer(**options)
    trainer.limit, call = 0, trainer.child.call

    async def gated(method, *args):
        while method.__name__ == "update" and args[1] > trainer.limit:
            await asyncio.sleep(0.005)
        return await call(method, *args)

    trainer.child.call = gated
    return trainer


def versions(trainer):
    """What each ready replica serves, lowest first."""
    assert not trainer.task.done(), trainer.task.result()
    pool = trainer.attempt.pool
    return sorted(one.version for one in map(pool.newest, pool.ready) if one)


async def advance(trainer, step, serving):
    """Train up to `step`, and wait until the replicas serve these versions."""
    trainer.limit = step
    await trainer.reaches(step)
    await until(lambda: versions(trainer) == serving)


async def finish(trainer):
    trainer.limit = float("inf")
    return await trainer.succeeds()


async def received(replica, source=None):
    figures = await scrape(replica.url)
    sources = [source] if source else ["coordinator", "peer"]
    return sum(figures[f"adapter_received_bytes_total {one}"] for one in sources)


def sampled_by(sample):
    """The version of each sampled token, which the fake engine writes into it."""
    return [int(token) // 1000 for token in sample.tokens[sample.trained]]


def assert_no_stray_token(learner, staleness):
    for trained, samples in enumerate(learner.samples):
        for sample in samples:
            assert all(trained - staleness <= one <= trained for one in sampled_by(sample))
