"""How a replica's copy of the model gets to the version that is wanted."""

import shutil
from collections import Counter

import pytest

from rljob.api.wire import Shard, ShardPatch
from rljob.coordinator import server as coordinator
from rljob.core import serving
from rljob.replicas import fanout, publisher
from rljob.sidecar.full import shards
from tests.coordinator.full.helpers import (
    MODEL_BYTES,
    SHARD_BYTES,
    advance,
    assert_no_stray_token,
    finish,
    received,
    stepped,
    versions,
)
from tests.fakes import model
from tests.fakes.learner import FakeLearner
from tests.rig import until
from tests.sidecar.test_metrics import scrape


async def test_a_step_costs_its_patches_and_says_so(rig):
    replica, trainer = await rig.replica(), stepped(rig)
    costs = []
    for step in range(4):
        await advance(trainer, step, [step])
        costs.append(await received(replica))
    assert not (await finish(trainer)).warnings
    rig.assert_whole_history()

    lines = rig.metrics()
    assert MODEL_BYTES < costs[0] < 1.1 * MODEL_BYTES  # the verification model, and a patch from it
    assert [line["patchBytes"] for line in lines[:3]] == [costs[n + 1] - costs[n] for n in range(3)]
    assert all(0 < line["pauseSeconds"] < line["syncSeconds"] for line in lines[:3])


async def test_a_late_joiner_catches_up_although_each_shard_takes_it_two_steps(rig, monkeypatch):
    monkeypatch.setattr(model, "KINDS", tuple("abcdef"))
    monkeypatch.setattr(publisher, "LONGEST_CHAIN", 4)  # far fewer steps than it needs in all
    rig.set(training={"steps": 100}, sync={"verify": False})
    await rig.replica()
    trainer, whole, stream = stepped(rig), [], serving.stream
    await advance(trainer, 1, [1])

    async def slowly(request, size, *rest):
        if size == SHARD_BYTES:
            whole.append(request.query["replica"])
            await advance(trainer, trainer.limit + 2, [trainer.limit + 2])
        return await stream(request, size, *rest)

    monkeypatch.setattr(serving, "stream", slowly)
    late = await rig.replica(name="late")
    await until(lambda: versions(trainer) == [13, 13])
    assert whole == ["late"] * 6
    assert late.engine.tensors == model.tensors(trainer.learner.steps)


async def test_a_resume_back_in_time_downloads_nothing(rig):
    rig.set(checkpoint={"everySteps": 4})
    replica, first = await rig.replica(), stepped(rig)
    for step in range(8):
        await advance(first, step, [step])
    await until(lambda: first.report.progress.checkpoint)
    await first.kill()
    before, second = await received(replica), stepped(rig)
    await until(lambda: versions(second) == [4])
    assert replica.engine.tensors == model.tensors(second.learner.steps)
    assert await received(replica) == before
    await finish(second)
    rig.assert_whole_history()


@pytest.mark.parametrize("spoilt", ["shard", "download"])
async def test_a_patch_that_fails_costs_its_shard_only(rig, spoilt):
    class Careless(FakeLearner):
        def export(self, folder, check):
            weights = super().export(folder, check)
            if len(self.steps) == 1 and spoilt == "download":
                weights.patches[0].file.path.write_bytes(b"damaged")
            return weights

    replica, trainer = await rig.replica(), stepped(rig, learner=Careless())
    await advance(trainer, 0, [0])
    if spoilt == "shard":
        min(replica.folder.glob("model/*")).write_bytes(bytes(SHARD_BYTES))
    before = await received(replica)
    await advance(trainer, 1, [1])
    assert replica.engine.tensors == model.tensors(trainer.learner.steps)
    assert SHARD_BYTES < await received(replica) - before < 1.1 * SHARD_BYTES
    assert (await scrape(replica.url))["bad_patches_total"] == (spoilt == "shard")
    assert not (await finish(trainer)).warnings


async def test_shards_and_patches_go_from_peer_to_peer(rig, monkeypatch):
    copies = Counter()

    async def send_file(request, path, sent):
        copies[request.match_info["digest"]] += 1
        return await serving.send_file(request, path, sent)

    monkeypatch.setattr(coordinator, "send_file", send_file)
    monkeypatch.setattr(fanout, "COPIES", 1)
    rig.set(sync={"verify": False})
    replicas, trainer = [await rig.replica() for _ in range(5)], stepped(rig)
    for step in range(3):
        await advance(trainer, step, [step] * 5)
    assert set(copies.values()) == {1}
    assert sum([await received(one, "peer") for one in replicas]) > 4 * MODEL_BYTES
    assert not (await finish(trainer)).warnings
    assert_no_stray_token(trainer.learner, 2)


async def test_many_replicas_do_not_blame_peers_that_have_moved_on(rig):
    for _ in range(12):
        await rig.replica()
    trainer = stepped(rig)
    await advance(trainer, 0, [0] * 12)
    assert not (await finish(trainer)).warnings


async def test_old_files_go_on_both_sides(rig, monkeypatch):
    monkeypatch.setattr(publisher, "LONGEST_CHAIN", 3)
    monkeypatch.setattr(shards, "MOST_KEPT", 5)
    rig.set(training={"steps": 20})
    replica, trainer = await rig.replica(), stepped(rig)
    for step in range(12):
        await advance(trainer, step, [step])

    def sizes(folder, pattern):
        return Counter(file.stat().st_size == SHARD_BYTES for file in folder.glob(pattern))

    # The verification model and the newest. Equal patches of two shards are one file.
    await until(lambda: len(list(trainer.attempt.options.scratch.glob("?" * 32))) <= 4 + 2 * 3)
    assert sizes(trainer.attempt.options.scratch, "?" * 32)[True] == 4
    assert sizes(replica.folder, "*/*") == {True: 2, False: 2 * 5}


async def test_a_disk_that_is_too_small_ends_the_job_before_any_step(rig, monkeypatch):
    usage = shutil.disk_usage

    def cramped(path):
        small = "replica" in str(path)
        return usage(path)._replace(free=2 * MODEL_BYTES) if small else usage(path)

    monkeypatch.setattr(shutil, "disk_usage", cramped)
    replica = await rig.replica()
    assert str(replica.folder) in await rig.trainer().fails("DiskTooSmall")
    assert not replica.engine.rollouts


def link(source, target, size):
    return ShardPatch(digest="0" * 64, size=size, source=source * 64, target=target * 64)


@pytest.mark.parametrize(
    ("offered", "kept", "route"),
    [
        ([link("a", "b", 40), link("b", "c", 40)], [], "bc"),
        ([link("a", "b", 60), link("b", "c", 40)], [], None),
        ([link("b", "c", 1)], [], None),
        ([], [link("c", "b", 90), link("b", "a", 90)], "bc"),
        ([link("b", "c", 10)], [link("b", "a", 90)], "bc"),
        ([link("a", "c", 1)], [link("b", "a", 9), link("b", "c", 9)], "bc"),
        ([link("c", "a", 1)], [], None),
    ],
)
def test_the_route_is_the_one_with_the_least_download(offered, kept, route):
    goal = Shard(digest="c" * 64, size=100, patches=[])
    hops = shards.cheapest_route("a" * 64, goal, offered, kept)
    assert (hops and "".join(hop.result[0] for hop in hops)) == route


async def test_no_chain_is_as_large_as_its_shard(rig, monkeypatch):
    monkeypatch.setattr(model, "shard", lambda kind, tensor: model.weights(**tensor).ljust(200))
    learner, offers = FakeLearner(), publisher.Publisher()
    learner.full = True
    for step in range(12):
        newest = offers.publish(step, learner.export(rig.folder, None))
        learner.steps.append([step])
    for shard in newest.shards:
        assert 1 < len(shard.patches) < 11
        assert sum(patch.size for patch in shard.patches) < shard.size
        assert shard.patches[-1].target == shard.digest
