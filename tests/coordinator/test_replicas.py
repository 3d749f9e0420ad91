"""Replicas that join, drain, die, freeze, refuse and lie."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from aiohttp import web

from rljob.core import serving
from rljob.core.learner import Learner
from rljob.local.process import loopback, url
from tests.rig import TOKEN, until


def slow(replica, seconds=0.02):
    replica.engine.token_seconds = lambda prompt: seconds
    return replica


async def status(address):
    async with aiohttp.ClientSession() as session, session.get(address) as response:
        return response.status


async def finish(rig, trainer):
    """End a run of many steps a little after where it is, and check its history."""
    await rig.edit(training={"steps": len(trainer.learner.steps) + 8})
    report = await trainer.succeeds()
    rig.assert_whole_history()
    return report


@pytest.fixture(autouse=True)
def long_run(rig):
    rig.set(training={"steps": 100_000})


async def test_replicas_that_are_still_starting_do_not_hold_the_others_back(rig):
    working = slow(await rig.replica(), 1000)
    for _ in range(3):
        await (await rig.replica()).engine.stop()
    trainer = rig.trainer()
    await until(lambda: len(trainer.attempt.pool.replicas) == 4)
    await until(lambda: len(working.engine.running) == 3 * 4)


PARSERS = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
CACHE = "kv-cache-memory-bytes"


@pytest.mark.parametrize(
    ("shared", "split"),
    [(None, False), ({"mode": "DRA"}, False), ({"mode": "DRA"}, True)],
)
async def test_an_engine_waits_for_the_learner_only_to_measure_a_shared_gpu(rig, shared, split):
    rig.settings["sharedGPU"] = shared
    may_start = (await rig.replica()).folder / "engine.yaml"
    trainer, seen = rig.trainer(), []
    call, trainer.learner.splits, waits = trainer.child.call, split, bool(shared and not split)

    async def answered_a_poll():
        """A sidecar calls again only once it has acted on the last answer."""
        (replica,) = (await until(lambda: trainer.attempt.pool.replicas)).values()
        for _ in range(2):
            await until(lambda heard=replica.heard: replica.heard > heard)

    async def loading(method, *args):
        if method is Learner.verification:
            await (answered_a_poll() if waits else until(may_start.exists))
            seen.append(may_start.exists())
        return await call(method, *args)

    trainer.child.call = loading
    await trainer.reaches(1)
    assert seen == [not waits]
    assert json.loads(may_start.read_text()) == PARSERS | ({CACHE: 4000} if split else {})


async def test_a_split_of_the_gpu_holds_only_for_the_flags_that_it_was_made_for(rig):
    async def options_of_a_new_replica():
        file = (await rig.replica()).folder / "engine.yaml"
        await until(file.exists)
        return json.loads(file.read_text())

    rig.set(sharedGPU={"mode": "DRA"}, training={"steps": 10**6})
    trainer = rig.trainer()
    trainer.learner.splits = True
    assert CACHE in await options_of_a_new_replica()
    await rig.edit(training={"learningRate": 0.5})
    assert CACHE in await options_of_a_new_replica()
    await rig.edit(inference={"args": ["--max-num-seqs=2048"]})
    assert await options_of_a_new_replica() == PARSERS


@pytest.mark.parametrize(("verify", "words"), [(True, "being checked"), (False, "loading")])
async def test_the_status_says_what_a_starting_replica_is_busy_with(rig, verify, words):
    rig.set(sync={"verify": verify})
    (await rig.replica()).engine.load_seconds = 600
    await rig.trainer().says("NoReplicas", f"they are {words}")


async def test_a_replica_joins_and_catches_up(rig):
    slow(await rig.replica())
    trainer = rig.trainer()
    await trainer.reaches(3)
    late = slow(await rig.replica())
    await until(lambda: late.engine.rollouts)

    assert int(late.engine.rollouts[0]["model"].split("-")[0][1:]) >= 3
    assert [pod.verified for pod in trainer.report.progress.inference.pods] == [True, True]
    await finish(rig, trainer)


@pytest.mark.parametrize("stop", [(), ("</answer>",)])
async def test_a_draining_replica_hands_back_its_rollouts(rig, stop):
    rig.set(rollout={"maxTokens": 60}, training={"steps": 1})
    rig.task.stop = stop
    leaving = slow(await rig.replica(), 0.2)
    trainer = rig.trainer()
    await until(lambda: len(leaving.engine.running) == 4 and leaving.engine.rollout_tokens > 30)
    staying = await rig.replica()
    leaving.stop.set()
    await trainer.succeeds()

    # They keep their tokens, unless a stop string could straddle the cut.
    assert {len(rollout["prompt"]) > 3 for rollout in staying.engine.rollouts} == {not stop}
    assert {len(sample.tokens) for sample in trainer.learner.samples[0]} == {63}
    await leaving.task


@pytest.mark.parametrize("victim", ["engine", "sidecar"])
async def test_work_moves_on_when_a_replica_dies(rig, victim, monkeypatch):
    monkeypatch.setattr("rljob.replicas.pool.LOST_SECONDS", 5)
    doomed, _ = slow(await rig.replica()), slow(await rig.replica())
    trainer = rig.trainer()
    await trainer.reaches(2)
    await until(lambda: doomed.engine.running)
    await (doomed.engine.stop() if victim == "engine" else doomed.kill())
    await finish(rig, trainer)


async def test_work_moves_off_a_frozen_engine_and_the_status_says_when_none_is_left(rig):
    first, second = [slow(await rig.replica(stall_seconds=2)) for _ in range(2)]
    trainer = rig.trainer()
    await trainer.reaches(2)
    first.engine.awake.clear()
    await trainer.reaches(len(trainer.learner.steps) + 6)
    assert await status(f"{first.url}/engine/healthz") == 503

    second.engine.awake.clear()
    assert "no progress" in await trainer.says("NoReplicas")
    first.engine.awake.set()
    await finish(rig, trainer)


async def test_an_engine_that_freezes_between_batches_is_noticed(rig):
    rig.set(sync={"maxStaleness": 0})
    engine = (await rig.replica(stall_seconds=2)).engine
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: len(engine.rollouts) == 4 and not engine.running)
    engine.awake.clear()
    trainer.child.awake.set()
    await trainer.says("NoReplicas", "no progress")


async def test_a_long_rollout_is_not_taken_for_a_freeze(rig):
    rig.set(rollout={"maxTokens": 60}, training={"steps": 1})
    replica = slow(await rig.replica(stall_seconds=6), 0.13)
    await rig.trainer().succeeds()
    assert len(replica.engine.rollouts) == 4


async def test_a_restarted_engine_takes_no_traffic_until_it_is_verified_and_loaded_again(rig):
    replica = slow(await rig.replica())
    engine, trainer = replica.engine, rig.trainer()
    await trainer.reaches(2)
    await engine.stop()
    engine.awake.clear()
    engine.loads.clear()
    engine.rollouts.clear()
    await engine.start()
    await until(lambda: not trainer.attempt.pool.ready)
    assert await status(f"{replica.url}/readyz") == 503
    assert not engine.rollouts

    engine.awake.set()
    await until(lambda: engine.rollouts)
    assert [name.split("-")[0] for name in engine.loads[:2]] == ["probe", "probe"]
    assert await status(f"{replica.url}/readyz") == 200
    await finish(rig, trainer)


async def test_a_verified_replica_stays_ready_while_the_coordinator_is_away(rig, caplog):
    replica = slow(await rig.replica())
    trainer = rig.trainer()
    await trainer.reaches(2)
    with caplog.at_level("INFO", "rljob"):
        caplog.clear()
        await trainer.kill()
        await until(lambda: "waiting for the coordinator" in caplog.text)
    assert await status(f"{replica.url}/readyz") == 200


async def test_a_permanent_error_is_reported_at_once_in_the_servers_words(rig):
    rig.set(rollout={"promptsPerStep": 1}, sync={"maxStaleness": 0})
    engine = (await rig.replica()).engine
    engine.errors = [(400, "Token id 99999 is out of vocabulary")] * 5
    message = await rig.trainer().fails("GenerationRefused")
    assert "Token id 99999 is out of vocabulary" in message
    assert len(engine.errors) == 4


async def test_passing_faults_and_dropped_connections_are_retried(rig):
    engine = (await rig.replica()).engine
    engine.errors = [(0, ""), (503, "paused"), (500, "oops"), (0, ""), (429, "busy")]
    trainer = rig.trainer()
    await trainer.reaches(1)
    await finish(rig, trainer)
    assert not engine.errors


async def test_a_request_that_always_breaks_the_engine_ends_the_job(rig):
    rig.set(rollout={"promptsPerStep": 1}, sync={"maxStaleness": 0})
    (await rig.replica()).engine.errors = [(500, "CUDA error: device-side assert")] * 50
    assert "device-side assert" in await rig.trainer().fails("GenerationFailed")


async def test_an_ignored_kind_of_module_fails_the_job_by_name_before_step_one(rig):
    engine = (await rig.replica()).engine
    engine.ignored = {"down_proj"}
    message = await rig.trainer().fails("AdapterNotApplied")
    assert "down_proj" in message
    assert "q_proj" not in message
    assert not engine.rollouts


async def test_a_replica_with_other_base_weights_is_left_out(rig):
    rig.set(inference={"replicas": 2})
    wrong, _ = await rig.replica(), slow(await rig.replica())
    wrong.engine.base = "other"
    trainer = rig.trainer()
    await until(lambda: trainer.report.warnings)
    report = await finish(rig, trainer)

    assert [warning.reason for warning in report.warnings] == ["BaseWeightsDiffer"]
    assert not wrong.engine.rollouts
    assert await status(f"{wrong.url}/readyz") == 503


async def test_replicas_that_go_wrong_later_are_taken_out_until_none_is_left(rig):
    rig.set(inference={"replicas": 2})
    first, second = slow(await rig.replica()), slow(await rig.replica())
    trainer = rig.trainer()
    await trainer.reaches(2)
    first.engine.base = "drifted"
    await until(lambda: trainer.report.warnings)
    await trainer.reaches(len(trainer.learner.steps) + 1)
    served = len(first.engine.rollouts)
    await trainer.reaches(len(trainer.learner.steps) + 3)
    assert len(first.engine.rollouts) == served

    second.engine.base = "drifted"
    assert "no replica is right" in await trainer.fails("PolicyDiffers")


@contextlib.asynccontextmanager
async def faulty_link(rig, fault):
    """A proxy to the coordinator that spoils downloads while `fault` holds a way to."""

    async def relay(request):
        data = await request.read()
        async with session.request(request.method, rig.url + request.path, data=data) as upstream:
            body = await upstream.read()
        if request.method != "GET" or not fault:
            return web.Response(status=upstream.status, body=body)
        fault.append(fault[0])  # so its length counts the downloads that were spoilt
        if fault[0] == "corrupt":
            return web.Response(body=body.replace(b"state", b"stale"))
        response = web.StreamResponse(headers={"Content-Length": str(len(body))})
        await response.prepare(request)
        await response.write(body[:5])
        request.transport.abort()
        return response

    app, sock = web.Application(), loopback()
    app.router.add_route("*", "/{path:.*}", relay)
    async with serving.client(TOKEN) as session, serving.serve(app, sock):
        yield url(sock)


@pytest.mark.parametrize("way", ["cut", "corrupt"])
async def test_a_bad_download_leaves_the_old_version_serving_and_is_retried(rig, way):
    fault = []
    async with faulty_link(rig, fault) as link:
        replica = slow(await rig.replica(via=link))
        trainer = rig.trainer()
        await trainer.reaches(2)
        fault.append(way)
        await trainer.says("DownloadFailed")
        loads = list(replica.engine.loads)
        await until(lambda spoilt=len(fault): len(fault) >= spoilt + 2)  # noqa: B008
        assert replica.engine.loads == loads
        assert loads[-1] in replica.engine.adapters
        assert await status(f"{replica.url}/readyz") == 200

        fault.clear()
        await finish(rig, trainer)
        await replica.kill()


@pytest.mark.parametrize("errors", [[(400, "bad file")], [(500, "bad file")] * 3])
async def test_an_adapter_that_is_refused_once_is_loaded_after_all(rig, errors):
    engine = slow(await rig.replica()).engine
    trainer = rig.trainer()
    await trainer.reaches(1)
    engine.load_errors = list(errors)
    await trainer.says("AdapterLoadFailing", "bad file")
    await finish(rig, trainer)


async def test_an_engine_that_stops_taking_adapters_asks_to_be_restarted(rig):
    replica = slow(await rig.replica())
    engine, trainer = replica.engine, rig.trainer()
    await trainer.reaches(1)
    engine.load_errors = [(500, "out of memory")] * 100
    await trainer.says("NoReplicas", "out of memory")
    assert await status(f"{replica.url}/engine/healthz") == 503
    await engine.stop()
    await asyncio.sleep(5)
    engine.load_errors.clear()
    await engine.start()
    await finish(rig, trainer)


async def test_adapters_that_no_engine_ever_takes_end_the_job(rig):
    (await rig.replica()).engine.load_errors = [(400, "rank too high")] * 100
    assert "rank too high" in await rig.trainer().fails("EngineRefused")


async def test_a_wrong_engine_asks_to_be_restarted_in_the_end(rig):
    rig.set(inference={"replicas": 2}, training={"steps": 10**6})
    wrong, _ = await rig.replica(), slow(await rig.replica(), 10)
    wrong.engine.base = "other"
    trainer = rig.trainer()
    await until(lambda: trainer.report.warnings)
    assert await status(f"{wrong.url}/engine/healthz") == 200
    await asyncio.sleep(130)
    assert await status(f"{wrong.url}/engine/healthz") == 503
