"""The OpenAI API, for talking to the policy while it trains. It has a port and token of its own."""

import msgspec
from aiohttp import web

from rljob.api.engine import BASE_MODEL
from rljob.core.serving import MIB, application, error
from rljob.sidecar.replica import Sidecar
from rljob.sidecar.server import counted, relay

POLICY_MODEL = "policy"
MODELS = (POLICY_MODEL, BASE_MODEL)
BODY_LIMIT = 4 * MIB


def build(replica: Sidecar, token: str) -> web.Application:
    async def models(_: web.Request) -> web.Response:
        data = [{"id": id_, "object": "model", "created": 0, "owned_by": "rljob"} for id_ in MODELS]
        return web.json_response({"object": "list", "data": data})

    async def complete(request: web.Request) -> web.StreamResponse:
        try:
            body = msgspec.json.decode(await request.read(), type=dict)
        except msgspec.DecodeError as problem:
            return error(400, f"the body must be a JSON object: {problem}")
        if body.get("model") not in MODELS:
            return error(404, f"the models here are `{POLICY_MODEL}` and `{BASE_MODEL}`")
        if not replica.ready:
            return error(503, "this replica is not ready")
        if body["model"] == BASE_MODEL:
            return await relay(request, replica.engine, request.path, body)
        newest = max(replica.store.serving.values(), key=lambda adapter: adapter.version).name
        with replica.store.lease(newest):
            return await relay(request, replica.engine, request.path, body | {"model": newest})

    app = application(token, limit=BODY_LIMIT)
    app.router.add_get("/v1/models", models)
    for path in ("/v1/chat/completions", "/v1/completions"):
        app.router.add_post(path, counted(complete, replica, "chat"))
    return app
