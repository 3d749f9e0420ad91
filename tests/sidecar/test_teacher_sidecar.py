"""What the process beside a teacher's vLLM lets through, and what it says of that vLLM."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from rljob.core.concurrency import cancel
from rljob.local.process import loopback, url
from rljob.sidecar import teacher
from tests.fakes.echo_engine import EchoEngine
from tests.rig import TOKEN, until

SCORE = {"prompt": [1, 2, 3], "max_tokens": 1, "prompt_logprobs": 0}
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def answers(client, path, status):
    async with asyncio.timeout(60):
        while (await client.get(path)).status_code != status:
            await asyncio.sleep(0.05)


@pytest.fixture
async def pod(short_path):
    engine, sock, stop = await EchoEngine(short_path / "e").start(), loopback(), asyncio.Event()
    task = asyncio.create_task(teacher.run(engine.address, TOKEN, sock, stop, stall_seconds=2))
    async with httpx.AsyncClient(base_url=url(sock), trust_env=False, timeout=60) as client:

        async def score(**more):
            return await client.post("/v1/completions", json=SCORE | more, headers=BEARER)

        await answers(client, "/readyz", 200)
        yield SimpleNamespace(engine=engine, client=client, score=score, stop=stop, task=task)
    await cancel([task])
    await engine.stop()


async def test_only_two_routes_reach_vllm_and_only_with_the_token(pod):
    assert (await pod.score()).json() == SCORE
    assert (await pod.client.get("/v1/models", headers=BEARER)).json()["data"][0]["id"] == "teacher"
    for status in (400, 404, 500):
        response = await pod.score(status=status)
        assert (response.status_code, response.json()["error"]["message"]) == (status, "as asked")
    for method, path in ("GET", "/v1/models"), ("POST", "/v1/completions"):
        for headers in {}, {"Authorization": "Bearer other"}:
            assert (await pod.client.request(method, path, headers=headers)).status_code == 401
    for path in "/v1/chat/completions", "/invocations", "/pause", "/tokenize":
        assert (await pod.client.post(path, json={}, headers=BEARER)).status_code == 404
    assert pod.engine.paths <= {"/v1/models", "/v1/completions", "/metrics"}


async def test_it_answers_503_while_vllm_is_away(pod):
    await pod.engine.stop()
    assert (await pod.score()).status_code == 503
    await answers(pod.client, "/engine/healthz", 503)
    assert (await pod.client.get("/v1/models", headers=BEARER)).status_code == 503
    assert (await pod.client.get("/healthz")).status_code == 200
    await pod.engine.start()
    await answers(pod.client, "/readyz", 200)
    assert (await pod.score()).status_code == 200


async def test_a_frozen_vllm_fails_its_probe_until_it_scores_again(pod):
    pod.engine.awake.clear()
    stuck = asyncio.create_task(pod.score())
    await answers(pod.client, "/engine/healthz", 503)
    await until(lambda: pod.engine.waiting == 2)  # the sidecar's own request
    assert "no progress" in (await pod.score()).json()["error"]["message"]
    pod.engine.awake.set()
    await answers(pod.client, "/engine/healthz", 200)
    await stuck


async def test_it_finishes_running_requests_before_it_stops(pod):
    pod.engine.awake.clear()
    running = asyncio.create_task(pod.score())
    await until(lambda: pod.engine.waiting)
    pod.stop.set()
    await answers(pod.client, "/readyz", 503)
    assert (await pod.score()).status_code == 503
    await asyncio.sleep(0.3)
    pod.engine.awake.set()
    assert (await running).json() == SCORE
    await pod.task
