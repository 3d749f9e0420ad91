"""The OpenAI API, for talking to the policy while it trains. It has a port and token of its own."""

from typing import Any

import msgspec
from aiohttp import web

from rljob.api.engine import BASE_MODEL, POLICY_MODEL
from rljob.api.limits import CHAT_BYTES, CHAT_SEQUENCES
from rljob.core.concurrency import Changes
from rljob.core.sampling import SAMPLING_MASK, with_mask
from rljob.core.serving import application, error
from rljob.sidecar.engine import served_as
from rljob.sidecar.replica import Sidecar
from rljob.sidecar.server import counted, relay

TOP_K = 1000
"""The default where vLLM lists each token's candidates, which must not be the whole vocabulary."""


def build(replica: Sidecar, token: str) -> web.Application:
    running, changes = 0, Changes()
    full = replica.options.full_weights
    names = (POLICY_MODEL,) if full else (POLICY_MODEL, BASE_MODEL)

    async def models(_: web.Request) -> web.Response:
        data = [{"id": id_, "object": "model", "created": 0, "owned_by": "rljob"} for id_ in names]
        return web.json_response({"object": "list", "data": data})

    async def complete(request: web.Request) -> web.StreamResponse:
        nonlocal running
        try:
            body = msgspec.json.decode(await request.read(), type=dict)
            wanted = _sequences(body)
        except (msgspec.DecodeError, RecursionError) as problem:
            return error(400, f"the body must be a JSON object, with a number as n: {problem}")
        if body.get("model") not in names:
            if full:
                cause = "with training.weights: Full, a replica holds no base model"
                return error(404, f"the only model here is `{POLICY_MODEL}`: {cause}")
            return error(404, f"the models here are `{POLICY_MODEL}` and `{BASE_MODEL}`")
        if wanted > CHAT_SEQUENCES:
            limit = f"the limit is {CHAT_SEQUENCES}, as training shares this replica"
            return error(400, f"n times the number of prompts is {wanted}, but {limit}")
        await changes.until(lambda: running + wanted <= CHAT_SEQUENCES)
        running += wanted
        try:
            return await answer(request, body)
        finally:
            running -= wanted
            changes.notify()

    async def answer(request: web.Request, body: dict[str, Any]) -> web.StreamResponse:
        if not replica.ready:
            return error(503, "this replica is not ready")
        if replica.desired.engine.get(SAMPLING_MASK):
            body = with_mask(body, TOP_K)
        if body["model"] == BASE_MODEL:
            return await relay(request, replica.engine, request.path, body)
        newest = max(replica.store.serving.values(), key=lambda adapter: adapter.version)
        with replica.store.lease(newest.name):
            body = body | {"model": served_as(newest)}
            return await relay(request, replica.engine, request.path, body)

    app = application(token, limit=CHAT_BYTES)
    app.router.add_get("/v1/models", models)
    for path in ("/v1/chat/completions", "/v1/completions"):
        app.router.add_post(path, counted(complete, replica, "chat"))
    return app


def _sequences(body: dict[str, Any]) -> int:
    """How many completions a request asks for. Like vLLM, it takes a number in quotes."""
    n = msgspec.convert(body.get("n") or 1, int, strict=False)
    prompts = body.get("prompt")
    many = isinstance(prompts, list) and any(isinstance(one, str | list) for one in prompts)
    return max(n, 1) * (len(body["prompt"]) if many else 1)
