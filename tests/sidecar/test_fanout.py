"""Adapters on their way from the coordinator through peers, some of which fail."""

import asyncio
import contextvars
import dataclasses
import gc
import hashlib
import itertools
import tracemalloc
from collections import Counter

import psutil
import pytest

from rljob.coordinator import server as coordinator
from rljob.core import serving
from rljob.replicas import fanout
from rljob.sidecar import download, server
from rljob.store.layout import ADAPTER_WEIGHTS as WEIGHTS
from tests.fakes.learner import FakeLearner
from tests.rig import TOKEN, until
from tests.sidecar.test_metrics import scrape

MIB = serving.MIB


class Padded(FakeLearner):
    def __init__(self, size):
        super().__init__()
        self.padding = b"\n" + bytes(size)

    def serialise(self, check):
        export = super().serialise(check)
        return dataclasses.replace(export, weights=export.weights + self.padding)


UPLOADS, STREAM = contextvars.ContextVar("uploads", default=None), serving.stream


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    """Both kinds of server share `stream`, so each request says which `Uploads` watches it."""

    def stream(*args):
        return uploads.stream(*args) if (uploads := UPLOADS.get()) else STREAM(*args)

    monkeypatch.setattr(serving, "stream", stream)


class Uploads:
    """Watches what one kind of server sends. `spoil` may hold up or change each piece."""

    def __init__(self, module, monkeypatch):
        self.copies, self.running, self.most = Counter(), Counter(), 0
        monkeypatch.setattr(module, "send_file", self._send_file)

    async def spoil(self, url, number, data):
        return data

    async def _send_file(self, request, path, sent):
        UPLOADS.set(self)
        return await serving.send_file(request, path, sent)

    async def stream(self, request, size, piece, sent):
        url, numbers = f"http://{request.host}", itertools.count()

        async def spoilt(length):
            return await self.spoil(url, next(numbers), await piece(length))

        self.copies[request.match_info["digest"]] += 1
        self.running[url] += 1
        self.most = max(self.most, self.running[url])
        try:
            return await STREAM(request, size, spoilt, sent)
        finally:
            self.running[url] -= 1


@pytest.fixture
def peers(monkeypatch):
    return Uploads(server, monkeypatch)


@pytest.fixture
def origin(monkeypatch):
    return Uploads(coordinator, monkeypatch)


async def all_serve(trainer, count, version=0):
    def versions():
        assert not trainer.task.done(), trainer.task.result()
        return [pod.version for pod in trainer.report.progress.inference.pods]

    await until(
        lambda: versions() == [version] * count and len(trainer.attempt.pool.ready) == count
    )


async def held(rig, count, size=0):
    """Replicas that serve version 0, and a trainer that is held before its first update."""
    replicas = [await rig.replica() for _ in range(count)]
    trainer = rig.trainer(learner=Padded(size))
    trainer.child.awake.clear()
    await all_serve(trainer, count)
    return trainer, replicas


def only_adapter(trainer):
    (adapter,) = trainer.attempt.publisher.wanted
    return adapter


async def test_a_few_replicas_all_fetch_from_the_coordinator_at_once(rig, origin, peers):
    async def together(url, number, data):
        await until(lambda: origin.most == 4)
        return data

    origin.spoil = together
    await held(rig, 4)
    assert not peers.copies


async def test_many_replicas_cost_the_coordinator_four_copies_and_swamp_no_peer(rig, origin, peers):
    async def slowly(url, number, data):
        await asyncio.sleep(0.05)
        return data

    peers.spoil = slowly
    rig.set(training={"steps": 2}, sync={"maxStaleness": 0})
    trainer, _ = await held(rig, 20)
    assert list(origin.copies.values()) == [4] * 3  # two probes, and version 0
    assert list(peers.copies.values()) == [16] * 3

    trainer.child.awake.set()
    assert not (await trainer.succeeds()).warnings
    rig.assert_whole_history()
    assert max(origin.copies.values()) == 4
    assert peers.most == 2


async def test_a_late_joiner_gets_the_probes_and_a_pinned_version_from_peers(rig, origin, peers):
    trainer, _ = await held(rig, 4)
    publisher, pinned = trainer.attempt.publisher, only_adapter(trainer)
    publisher.pin(pinned)
    trainer.learner.steps.append([])
    publisher.publish(1, trainer.learner.export(rig.folder, None))
    await all_serve(trainer, 4, version=1)
    late = await rig.replica()
    await all_serve(trainer, 5, version=1)
    assert pinned.name in late.engine.adapters
    assert list(origin.copies.values()) == [4] * 4
    assert peers.copies == dict.fromkeys(origin.copies, 1)
    figures = await scrape(late.url)
    assert figures["adapter_received_bytes_total coordinator"] == 0
    assert figures["adapter_received_bytes_total peer"] > 0


async def test_a_new_coordinator_learns_who_has_what(rig, origin, peers, monkeypatch):
    first, _ = await held(rig, 2)
    await first.kill()
    monkeypatch.setattr(fanout, "COPIES", 0)
    origin.copies.clear()
    second = rig.trainer(learner=Padded(0))
    second.child.awake.clear()
    await all_serve(second, 2)
    await rig.replica()
    await all_serve(second, 3)
    assert not origin.copies
    assert peers.copies.total() == 3


@pytest.mark.parametrize("way", ["dead", "frozen", "slow", "corrupt", "emptied"])
async def test_another_peer_stands_in_for_one_that_is(rig, origin, peers, monkeypatch, way):
    rig.set(sync={"verify": False})
    trainer, replicas = await held(rig, 4, size=(8 if way == "slow" else 3) * MIB)
    adapter, bad = only_adapter(trainer), []
    if way == "frozen":
        monkeypatch.setattr(download, "PEER_SILENT_SECONDS", 1)
    if way == "slow":
        monkeypatch.setattr(fanout, "PATIENCE_SECONDS", 1.5)
        monkeypatch.setattr(fanout, "SLOWER", 0)
    if way == "emptied":
        first = next(iter(trainer.attempt.pool.replicas))
        (rig.folder / first / adapter.name / WEIGHTS).unlink()

    async def spoil(url, number, data):
        bad.append(url)
        if url != bad[0] or not number or way == "emptied":
            return data
        if way == "dead":
            await next(replica for replica in replicas if replica.url == url).kill()
        await asyncio.sleep({"frozen": 1000, "slow": 1}.get(way, 0))
        return b"x" * len(data) if way == "corrupt" else data

    peers.spoil = spoil
    late = await rig.replica()
    await until(lambda: late.engine.loads)

    weights = (late.folder / adapter.name / WEIGHTS).read_bytes()
    assert hashlib.sha256(weights).hexdigest() == adapter.digest
    assert origin.copies == {adapter.digest: 4}
    assert (await scrape(late.url))["adapter_fetch_failures_total peer"] >= 1
    assert not trainer.report.warnings


async def test_a_peer_that_wasted_time_is_left_out_for_the_next_adapters_too(
    rig, peers, monkeypatch
):
    await held(rig, 4)
    monkeypatch.setattr(download, "PEER_SILENT_SECONDS", 1)
    monkeypatch.setattr(fanout, "SHUNNED", 1000)
    asked = []

    async def first_is_frozen(url, number, data):
        asked.append(url)
        await asyncio.sleep(1000 * (url == asked[0]))
        return data

    peers.spoil = first_is_frozen
    late = await rig.replica()
    await until(lambda: len(late.engine.loads) == 3)
    assert asked.count(asked[0]) == 1


async def test_when_no_peer_works_the_coordinator_serves_everyone_and_says_so(rig, origin, peers):
    async def refuse(url, number, data):
        raise ConnectionResetError

    peers.spoil = refuse
    rig.set(training={"steps": 2})
    trainer, _ = await held(rig, 10)
    assert list(origin.copies.values()) == [10] * 3
    trainer.child.awake.set()
    assert [warning.reason for warning in (await trainer.succeeds()).warnings] == ["PeersFailing"]
    rig.assert_whole_history()


async def test_the_coordinator_stands_in_when_all_holders_have_left(rig, origin):
    trainer, replicas = await held(rig, 4)
    for replica in replicas:
        replica.stop.set()
    await asyncio.wait([replica.task for replica in replicas])
    late = await rig.replica()
    await until(lambda: len(late.engine.loads) == 3)
    assert list(origin.copies.values()) == [5] * 3
    assert not trainer.report.warnings


async def test_a_reader_gets_all_of_a_file_that_is_retired_meanwhile(rig, peers):
    rig.set(training={"steps": 2})
    trainer, (replica,) = await held(rig, 1, size=5 * MIB)
    adapter = only_adapter(trainer)

    async def once_it_is_gone(url, number, data):
        await until(lambda: not (replica.folder / adapter.name).exists())
        return data

    peers.spoil = once_it_is_gone
    address = f"{replica.url}/v1/adapters/{adapter.digest}"
    async with serving.client(TOKEN) as session:
        async with session.get(address) as response:
            trainer.child.awake.set()
            assert hashlib.sha256(await response.read()).hexdigest() == adapter.digest
        async with session.get(address) as response:
            assert response.status == 404


async def test_a_frozen_reader_is_dropped(rig, origin, peers, monkeypatch):
    trainer, (replica,) = await held(rig, 1, size=32 * MIB)
    monkeypatch.setattr(serving, "SILENT_SECONDS", 0.2)
    path = f"/v1/adapters/{only_adapter(trainer).digest}"
    for url, uploads in ((rig.url, origin), (replica.url, peers)):
        async with serving.client(TOKEN) as session, session.get(url + path) as response:
            assert response.ok
            await until(lambda uploads=uploads: not uploads.running.total())


@pytest.mark.parametrize("reader", ["frozen", "gone"])
async def test_a_broken_download_keeps_no_weights_on_the_disk(rig, origin, monkeypatch, reader):
    """An open file would hold its blocks, even until the next full collection."""
    rig.set(sync={"verify": False})
    trainer, _ = await held(rig, 0, size=32 * MIB)
    (adapter,) = await until(lambda: trainer.attempt.publisher.wanted)
    path = str(trainer.attempt.publisher.file(adapter.digest).path)

    def is_open():
        return path in (file.path for file in psutil.Process().open_files())

    monkeypatch.setattr(serving, "SILENT_SECONDS", 1 if reader == "frozen" else 1000)
    gc.disable()
    try:
        address = f"{rig.url}/v1/adapters/{adapter.digest}"
        async with serving.client(TOKEN) as session, session.get(address):
            assert reader == "frozen" or is_open()
            await until(lambda: reader == "gone" or not origin.running.total())
        await until(lambda: not is_open(), 5)
    finally:
        gc.enable()


async def test_only_the_files_of_wanted_weights_stay_in_the_scratch_folder(rig):
    rig.set(training={"steps": 4}, evaluation={"everySteps": 2, "datasets": [{"name": "test"}]})
    await rig.replica()
    trainer = rig.trainer()
    await trainer.succeeds()
    publisher, scratch = trainer.attempt.publisher, trainer.attempt.options.scratch
    wanted = [*publisher.wanted, *publisher.verification.adapters]
    assert [adapter.version for adapter in wanted] == [4, 0, 0]
    files = {publisher.file(adapter.digest).path for adapter in wanted}
    await until(lambda: set(scratch.glob("*.safetensors")) == files, 10)


async def test_a_large_adapter_passes_through_little_memory(rig, peers, monkeypatch):
    monkeypatch.setattr(fanout, "COPIES", 1)
    rig.set(sync={"verify": False})
    trainer, _ = await held(rig, 0, size=64 * MIB)
    await until(lambda: trainer.attempt.publisher.wanted)
    tracemalloc.start()
    try:
        for count in (1, 2):
            await rig.replica()
            await all_serve(trainer, count)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peers.copies.total() == 1
    assert peak < 48 * MIB
