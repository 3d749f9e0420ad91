"""Verification of more probe adapters than vLLM has slots."""

import pytest

from rljob.api.engine import adapter_slots
from rljob.sidecar import checks
from tests.fakes import model
from tests.rig import until

KINDS = tuple(f"kind_{letter}" for letter in "abcdefghij")


@pytest.fixture
async def engine(rig, monkeypatch):
    monkeypatch.setattr(model, "KINDS", KINDS)
    return await rig.engine()


def probes(names):
    return [name for name in names if name.startswith("probe-")]


async def test_as_many_are_scored_side_by_side_as_any_job_has_slots(rig, engine):
    decode, batches = engine._decode, {}

    async def in_one_batch(*args):
        if batch := frozenset(probes(engine.adapters)):
            batches[batch] = batches.get(batch, 0) + 1
            await until(lambda: batches[batch] == len(batch))
            assert all((replica.folder / name).exists() for name in batch)
        return await decode(*args)

    engine._decode = in_one_batch
    replica = await rig.replica(engine)
    await rig.trainer().succeeds()
    assert list(batches.values()) == [4, 4, 2]
    assert not probes(engine.adapters)
    assert adapter_slots(rig.set(sync={"maxStaleness": 0}).spec) >= checks.AT_ONCE


async def test_every_ignored_kind_is_named_whichever_batch_it_is_in(rig, engine):
    engine.ignored = {"kind_a", "kind_d", "kind_j"}
    await rig.replica(engine)
    message = await rig.trainer().fails("AdapterNotApplied")
    assert {kind for kind in KINDS if kind in message} == engine.ignored


async def test_a_refused_load_leaves_the_others_of_its_batch_loaded(rig, engine, caplog):
    engine.load_errors = [(400, "bad file")]
    await rig.replica(engine)
    await rig.trainer().succeeds()
    assert len(probes(engine.loads)) == len(KINDS)
    assert "bad file" in caplog.text
    assert "already been loaded" not in caplog.text
