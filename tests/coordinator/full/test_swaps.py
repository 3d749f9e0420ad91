"""Swaps of full weights: versions, turns, verification, and swaps that go wrong."""

import asyncio

import pytest

from rljob.replicas import swaps
from tests.coordinator.full.helpers import (
    advance,
    assert_no_stray_token,
    finish,
    sampled_by,
    stepped,
    versions,
)
from tests.fakes import model
from tests.fakes.learner import FakeLearner
from tests.rig import CHAT_TOKEN, TOKEN, lines, until
from tests.sidecar.test_access import call


def paused(replicas):
    return [one for one in replicas if not one.engine.unpaused.is_set()]


@pytest.mark.parametrize("staleness", [0, 2])
async def test_rollouts_go_on_through_swaps_and_count_as_their_oldest_token(rig, staleness):
    rig.set(sync={"maxStaleness": staleness, "inFlight": "Resume"}, training={"steps": 10})
    rig.set(rollout={"maxTokens": 20}, output={"saveRollouts": True})
    engines = [(await rig.replica()).engine for _ in range(2)]
    for engine in engines:
        engine.token_seconds = lambda prompt: 0.01 * (1 + prompt[0] % 7)
    trainer = rig.trainer()
    await trainer.succeeds()

    assert_no_stray_token(trainer.learner, staleness)
    assert sum(len(engine.rollouts) for engine in engines) == 10 * 4
    mixed = 0
    for step, samples in enumerate(trainer.learner.samples, 1):
        saved = lines(rig.output / f"rollouts/step-{step:06}.jsonl")
        oldest = sorted(min(sampled_by(sample)) for sample in samples)
        assert sorted(line["version"] for line in saved) == oldest
        mixed += sum(len(set(sampled_by(sample))) > 1 for sample in samples)
    assert bool(mixed) == bool(staleness)


@pytest.mark.parametrize("spans", [None, [{"version": "default", "start": 0, "end": 4}]])
async def test_an_answer_from_unknown_weights_is_asked_for_again(rig, spans):
    engine, spoilt = (await rig.replica()).engine, []

    def spoil(choice):
        if len(spoilt) < 3:
            spoilt.append(choice.update(weight_versions=spans, token_ids=[77_000] * 4))

    engine.spoil = spoil
    trainer = rig.trainer()
    await trainer.succeeds()
    assert_no_stray_token(trainer.learner, 2)
    assert len(engine.rollouts) == 8 * 4 + 3


async def test_equal_weights_take_no_pause(rig, monkeypatch):
    tensors = model.tensors
    monkeypatch.setattr(model, "tensors", lambda steps=(), noisy=(): tensors((), noisy))
    engine, trainer = (await rig.replica()).engine, stepped(rig)
    await advance(trainer, 0, [0])
    engine.reloading.clear()
    await advance(trainer, 1, [1])
    await finish(trainer)
    assert (rig.metrics()[0]["patchBytes"], rig.metrics()[0]["pauseSeconds"]) == (0, 0)


async def test_at_most_half_pause_at_once_and_a_stuck_one_loses_its_turn(rig):
    replicas, trainer = [await rig.replica() for _ in range(5)], stepped(rig)
    await advance(trainer, 0, [0] * 5)
    for one in replicas:
        one.engine.reloading.clear()
    trainer.limit = 1
    states = trainer.attempt.pool.replicas.values()
    await until(lambda: all(one.state.staged for one in states) and paused(replicas))
    await asyncio.sleep(swaps.TURN_SECONDS / 2)
    stuck = paused(replicas)
    assert len(stuck) == 2

    for one in replicas:
        if one not in stuck:
            one.engine.reloading.set()
    await until(lambda: versions(trainer) == [0, 0, 1, 1, 1])
    for one in stuck:
        one.engine.reloading.set()
    await finish(trainer)


async def test_a_long_reload_is_not_a_frozen_engine(rig, monkeypatch):
    monkeypatch.setattr("rljob.sidecar.watchdog.SLOWEST_LOAD", 100)
    engine, trainer = (await rig.replica(stall_seconds=5)).engine, stepped(rig)
    await advance(trainer, 0, [0])
    engine.load_seconds = 30
    await advance(trainer, 1, [1])
    assert [name.partition("-")[0] for name in engine.loads] == ["probe", "v0", "v1"]


async def test_a_reload_that_hangs_takes_the_replica_out_until_it_is_done_again(rig):
    replica, trainer = await rig.replica(stall_seconds=5), stepped(rig)
    await advance(trainer, 0, [0])
    replica.engine.reloading.clear()
    trainer.limit = 1
    await trainer.says("NoReplicas", "no progress")
    assert await call("GET", f"{replica.url}/engine/healthz") == 503
    replica.engine.reloading.set()
    await finish(trainer)
    assert [name.partition("-")[0] for name in replica.engine.loads[:3]] == ["probe", "v0", "probe"]
    assert_no_stray_token(trainer.learner, 2)


async def test_after_a_failed_reload_the_engine_stays_paused_until_it_is_restarted(rig):
    replica, trainer = await rig.replica(), stepped(rig)
    engine = replica.engine
    engine.token_seconds = lambda prompt: 0.5 * (prompt[0] % 3)
    await advance(trainer, 0, [0])
    engine.load_errors = [(500, "out of memory")]
    trainer.limit = 1
    await trainer.says("NoReplicas", "out of memory")
    await asyncio.sleep(30)
    assert paused([replica])
    for path in ("/readyz", "/engine/healthz"):
        assert await call("GET", replica.url + path) == 503

    await engine.stop()
    await engine.start()
    await finish(trainer)
    assert_no_stray_token(trainer.learner, 2)
    assert [name.partition("-")[0] for name in engine.loads[:3]] == ["probe", "v0", "probe"]


@pytest.mark.parametrize("verify", [True, False])
async def test_half_a_swap_is_done_again_by_the_next_sidecar(rig, verify):
    rig.set(sync={"verify": verify})
    replica, trainer = await rig.replica(name="one"), stepped(rig)
    engine = replica.engine
    engine.token_seconds = lambda prompt: 0.5 * (prompt[0] % 3)
    await advance(trainer, 0, [0])
    engine.reloading.clear()
    trainer.limit = 1
    await until(lambda: {tensor["version"] for tensor in engine.tensors.values()} == {0, 1})
    await replica.kill()
    await asyncio.sleep(1)
    engine.reloading.set()
    assert paused([replica])

    await rig.replica(engine, name="one")
    await finish(trainer)
    assert_no_stray_token(trainer.learner, 2)
    rig.assert_whole_history()


async def test_an_engine_that_restarts_between_two_looks_is_noticed_by_its_label(rig):
    engine, trainer = (await rig.replica()).engine, stepped(rig)
    await advance(trainer, 1, [1])
    engine.label, engine.tensors = "default", model.tensors()
    await until(lambda: engine.label.startswith("v1-"))
    assert engine.loads[-2].startswith("probe-")
    assert engine.tensors == model.tensors(trainer.learner.steps)


async def test_a_kind_of_tensor_that_reloads_miss_is_named(rig):
    engine = (await rig.replica()).engine
    engine.ignored = {"down_proj"}
    message = await rig.trainer().fails("WeightsNotApplied")
    assert "down_proj" in message and "q_proj" not in message
    assert not engine.rollouts


@pytest.mark.parametrize("step", [0, 3])
async def test_every_swap_is_checked(rig, step):
    engine = (await rig.replica()).engine

    class Overtaken(FakeLearner):
        def export(self, folder, check):
            weights = super().export(folder, check)
            if len(self.steps) == step:
                weights.probe.logprobs = [one - 1 for one in weights.probe.logprobs]
            return weights

    rig.set(sync={"maxStaleness": 0})
    assert f"v{step}-" in await rig.trainer(learner=Overtaken()).fails("PolicyDiffers")
    assert engine.label.startswith(f"v{step}-")


async def test_verification_that_is_turned_on_later_shows_training_no_noise(rig):
    rig.set(sync={"verify": False}, rollout={"maxTokens": 20})
    engine, trainer = (await rig.replica()).engine, stepped(rig)
    engine.token_seconds = lambda prompt: 0.05 * (prompt[0] % 3)
    await advance(trainer, 1, [1])
    await rig.edit(sync={"verify": True})
    await advance(trainer, 4, [4])
    assert trainer.report.progress.inference.pods[0].verified
    await finish(trainer)
    assert_no_stray_token(trainer.learner, 2)


async def test_vllms_development_routes_cannot_be_reached(rig):
    replica, trainer = await rig.replica(), stepped(rig)
    await advance(trainer, 0, [0])
    paths = ["/pause?mode=keep", "/resume", "/collective_rpc", "/update_weight_version"]
    for url, token in (replica.url, TOKEN), (replica.chat_url, CHAT_TOKEN):
        assert await call("GET", f"{url}/weight_info", token) == 404
        for path in paths:
            assert await call("POST", url + path, token, json={"new_version": "other"}) == 404
    assert replica.engine.label.startswith("v0-") and not paused([replica])


async def test_verification_that_is_turned_on_later_takes_half_the_replicas_at_a_time(rig):
    rig.set(sync={"verify": False})
    replicas, trainer = [await rig.replica() for _ in range(4)], stepped(rig)
    await advance(trainer, 0, [0] * 4)
    await rig.edit(sync={"verify": True})
    for one in replicas:
        one.engine.load_seconds = 0.8 * swaps.TURN_SECONDS
    trainer.limit, pool, serving = 1, trainer.attempt.pool, set()

    def verified():
        serving.add(len(pool.ready))
        return sum(one.state.verified for one in pool.ready) == 4

    await until(verified, every=0.05)
    assert min(serving) == 2
    await finish(trainer)
    assert_no_stray_token(trainer.learner, 2)


async def test_the_status_speaks_of_weights_while_the_first_load(rig):
    rig.set(sync={"verify": False})
    (await rig.replica()).engine.reloading.clear()
    await rig.trainer().says("NoReplicas", "loading the weights")
