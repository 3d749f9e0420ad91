"""Replicas that fetch full weights more slowly than training makes them."""

import asyncio
import math

import pytest

from rljob.api.wire import Shard
from rljob.replicas.publisher import Publisher
from rljob.sidecar.download import Downloader, DownloadFailed
from rljob.sidecar.full.store import ModelStore
from tests.coordinator.full.helpers import MODEL_BYTES, advance, finish, stepped, versions
from tests.rig import until


@pytest.fixture
async def lagging(rig, monkeypatch):
    """A trainer at step 0, one of whose two replicas gets no later version."""
    stuck, fetch = set(), Downloader.fetch

    async def failing(self, blob, path):
        if self._name in stuck:
            raise DownloadFailed("No space left on device")
        await fetch(self, blob, path)

    monkeypatch.setattr(Downloader, "fetch", failing)
    rig.set(training={"steps": 100})
    for name in "quick", "slow":
        await rig.replica(name=name)
    trainer = stepped(rig)
    await advance(trainer, 0, [0, 0])
    stuck.add("slow")
    return trainer


@pytest.fixture
def endless_patience(monkeypatch):
    monkeypatch.setattr("rljob.coordinator.loop.SYNC_PATIENCE", 1e6)


@pytest.mark.parametrize("every", [1, 50])
async def test_a_laggard_does_not_hold_training_up(rig, lagging, endless_patience, every):
    await rig.edit(checkpoint={"everySteps": every})
    await advance(lagging, 12, [0, 12])
    assert rig.metrics()[0]["syncSeconds"] is None and rig.metrics()[0]["patchBytes"]


async def test_a_laggard_does_not_hold_a_stop_up(rig, lagging, endless_patience):
    await rig.edit(checkpoint={"everySteps": 2})
    await advance(lagging, 2, [0, 2])
    lagging.stop.set()
    lagging.limit = 3  # a stop waits for an update that has begun
    _, report = await lagging.ends()
    assert (report.state, report.progress.checkpoint.step) == ("Stopped", report.progress.step)


async def test_a_record_waits_for_the_patches_and_not_the_model(rig, lagging, monkeypatch):
    monkeypatch.setattr("rljob.coordinator.loop.SLOW_LINK", MODEL_BYTES / 300)
    await advance(lagging, 1, [0, 1])
    await until(lambda: (rig.output / "metrics.jsonl").exists() and rig.metrics(), every=0.1)


async def test_the_storage_is_not_blamed_for_a_laggard(rig, lagging, endless_patience):
    await rig.edit(training={"steps": 2}, checkpoint={"everySteps": 2})
    await advance(lagging, 2, [0, 2])
    await asyncio.sleep(30)
    assert not lagging.task.done() and "StorageSlow" not in lagging.attempt.notices.holdups


async def test_without_patches_a_version_is_kept_for_a_slow_joiner(rig, monkeypatch):
    def unpatched(self, file, weights):
        return Shard(digest=file.digest, size=file.size, patches=[])

    async def slowly(self, blob, path, fetch=Downloader.fetch):
        await fetch(self, blob, path)
        if self._name == "late" and trainer.limit < 30:
            trainer.limit += 2
            await trainer.reaches(trainer.limit)

    monkeypatch.setattr(Publisher, "_shard", unpatched)
    monkeypatch.setattr(Downloader, "fetch", slowly)
    rig.set(training={"steps": 32}, sync={"verify": False})
    await rig.replica()
    trainer = stepped(rig)
    await advance(trainer, 0, [0])
    await rig.replica(name="late")
    await until(lambda: len(versions(trainer)) == 2)
    assert trainer.limit < 30
    trainer.limit = 30
    await advance(trainer, 30, [30, 30])
    assert trainer.attempt.publisher.kept is None
    (warning,) = (await finish(trainer)).warnings
    assert warning.reason == "ReplicaOutrun" and warning.message.startswith("late: ")


async def test_a_version_that_is_overtaken_while_it_is_staged_is_still_served(rig, monkeypatch):
    """Else a replica would stand idle on an old one for as long as steps come that fast."""

    async def overtaken(self, model, stage=ModelStore.stage):
        await stage(self, model)
        if model.version == 1:
            trainer.limit = 2
            await until(lambda: trainer.attempt.pool.replicas["only"].state.revision > revision())
        elif model.version == 2:
            await asyncio.Event().wait()

    def revision():
        desired = trainer.attempt.pool.replicas["only"].desired
        return desired.revision - 1 if desired.adapters[0].version == 2 else math.inf

    rig.set(training={"steps": 100})
    await rig.replica(name="only")
    trainer = stepped(rig)
    await advance(trainer, 0, [0])
    monkeypatch.setattr(ModelStore, "stage", overtaken)
    await advance(trainer, 1, [1])
    assert trainer.report.progress.step == 2


async def test_the_wait_for_a_version_counts_as_inference(rig, monkeypatch):
    async def slowly(self, model, stage=ModelStore.stage):
        await asyncio.sleep(2)
        await stage(self, model)

    monkeypatch.setattr(ModelStore, "stage", slowly)
    rig.set(training={"steps": 3}, sync={"maxStaleness": 0, "verify": False})
    await rig.replica()
    await rig.trainer().succeeds()
    for line in rig.metrics()[1:]:
        assert line["inferenceWaitSeconds"] > line["rewardWaitSeconds"]
        assert line["bottleneck"] == "Inference"
