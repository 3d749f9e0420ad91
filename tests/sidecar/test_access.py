"""Who may call what, and how much they may send."""

import asyncio
import io
import subprocess
import sys

import aiohttp
import pytest

from rljob.api import limits
from rljob.api.wire import ATTEMPT_HEADER
from rljob.coordinator import server as coordinator
from rljob.core.concurrency import cancel
from rljob.sidecar import server
from tests.rig import CHAT_TOKEN, TOKEN, until

ROLLOUT = {"token_ids": [1, 2], "sampling_params": {"max_tokens": 50, "seed": 1}}


async def call(method, url, token=None, attempt=1, **options):
    headers = {ATTEMPT_HEADER: str(attempt)} | (
        {"Authorization": f"Bearer {token}"} if token else {}
    )
    async with aiohttp.request(method, url, headers=headers, **options) as response:
        return response.status


@pytest.fixture
async def replica(rig):
    """Serving version 0, with training held before its first update."""
    rig.set(training={"steps": 3})
    replica = await rig.replica()
    replica.trainer = rig.trainer()
    replica.trainer.child.awake.clear()
    await until(lambda: replica.engine.rollouts)
    replica.adapter = replica.engine.rollouts[0]["model"]
    replica.generate = f"{replica.url}/v1/adapters/{replica.adapter}/generate"
    return replica


async def test_only_health_and_metrics_are_open(rig, replica):
    for path in server.OPEN_PATHS:
        assert await call("GET", replica.url + path) == 200
    for path in ("/healthz", "/metrics"):
        assert await call("GET", rig.url + path) == 200

    guarded = [
        ("POST", replica.generate),
        ("GET", f"{replica.url}/v1/adapters/{'0' * 64}"),
        ("GET", f"{rig.url}/v1/report"),
        ("PUT", f"{rig.url}/v1/settings"),
        ("POST", f"{rig.url}/v1/replicas"),
        ("GET", f"{rig.url}/v1/adapters/{'0' * 64}"),
    ]
    for method, url in guarded:
        for token in (None, "wrong", "wröng", CHAT_TOKEN):
            assert await call(method, url, token) == 401
    assert await call("POST", replica.generate, TOKEN, json=ROLLOUT) == 200
    assert await call("GET", f"{replica.chat_url}/v1/models", TOKEN) == 401
    assert await call("GET", f"{replica.chat_url}/v1/models", CHAT_TOKEN) == 200


async def test_vllms_own_routes_cannot_be_reached(replica):
    paths = ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/inference/v1/abort_requests"]
    for path in [*paths, "/inference/v1/generate", "/adapters", "/pause", "/invocations"]:
        body = {"lora_name": replica.adapter}
        assert await call("POST", replica.url + path, TOKEN, json=body) == 404
        assert await call("POST", replica.chat_url + path, CHAT_TOKEN, json=body) == 404
    assert replica.adapter in replica.engine.adapters


async def test_a_body_past_the_limit_is_refused_before_it_is_sent(rig, replica):
    routes = [
        (replica.generate, TOKEN, server.BODY_LIMIT),
        (f"{replica.chat_url}/v1/completions", CHAT_TOKEN, limits.CHAT_BYTES),
        (f"{rig.url}/v1/replicas", TOKEN, coordinator.BODY_LIMIT),
    ]
    for url, token, limit in routes:
        address, _, path = url.removeprefix("http://").partition("/")
        reader, writer = await asyncio.open_connection(*address.split(":"))
        head = f"POST /{path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
        writer.write(f"{head}Content-Length: {limit + 1}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        writer.close()

    unannounced = {"data": io.BytesIO(b" " * (coordinator.BODY_LIMIT + 1)), "chunked": True}
    assert await call("POST", f"{rig.url}/v1/replicas", TOKEN, **unannounced) == 413


async def test_bad_requests_get_a_400(rig, replica):
    assert await call("POST", replica.generate, TOKEN, data="{") == 400
    assert await call("POST", replica.generate, TOKEN, attempt="x", json=ROLLOUT) == 400
    assert await call("PUT", f"{rig.url}/v1/settings", TOKEN, json={"generation": 9}) == 400
    assert await call("POST", f"{replica.chat_url}/v1/completions", CHAT_TOKEN, data="[]") == 400


async def test_a_lower_attempt_is_refused(replica):
    assert await call("POST", replica.generate, TOKEN, attempt=0, json=ROLLOUT) == 403


async def test_a_retired_adapter_stays_until_its_last_request_ends(replica):
    engine = replica.engine
    engine.token_seconds = lambda prompt: 1000 * (prompt == ROLLOUT["token_ids"])
    request = asyncio.create_task(call("POST", replica.generate, TOKEN, json=ROLLOUT))
    await until(lambda: ROLLOUT["token_ids"] in engine.running.values())
    replica.trainer.child.awake.set()
    await replica.trainer.succeeds()

    assert await call("POST", replica.generate, TOKEN, json=ROLLOUT) == 409
    assert replica.adapter in engine.adapters
    assert (replica.folder / replica.adapter).is_dir()
    await cancel([request])
    await until(lambda: not (replica.folder / replica.adapter).exists())
    assert replica.adapter not in engine.adapters


@pytest.mark.parametrize(
    "more",
    [{"n": 4096}, {"n": "4096"}, {"n": 4096.0}, {"n": 8, "prompt": ["a"] * 9}, {"n": "many"}],
)
async def test_a_chat_request_cannot_crowd_training_out(replica, more):
    body = {"model": "policy", "prompt": "a"} | more
    url = f"{replica.chat_url}/v1/completions"
    assert await call("POST", url, CHAT_TOKEN, json=body) == 400


async def test_chat_requests_take_turns_once_they_fill_their_share(replica, monkeypatch):
    running, most = [], []

    async def relay(*_):
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.05)
        running.pop()
        return aiohttp.web.Response()

    monkeypatch.setattr("rljob.sidecar.chat.relay", relay)
    body, url = {"model": "policy", "n": 32}, f"{replica.chat_url}/v1/chat/completions"
    calls = (call("POST", url, CHAT_TOKEN, json=body) for _ in range(6))
    assert await asyncio.gather(*calls) == [200] * 6
    assert max(most) <= 2


async def test_a_picture_must_come_with_its_rollout_and_not_by_address(replica):
    body = ROLLOUT | {"images": [f"{replica.url}/healthz"]}
    assert await call("POST", replica.generate, TOKEN, json=body) == 400


def test_a_sidecar_loads_no_numpy_until_it_patches():
    script = "import sys, rljob.sidecar.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
