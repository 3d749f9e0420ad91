"""The OpenAI API that agents call. Each episode has a key of its own."""

import asyncio
import hashlib
from functools import partial

import msgspec
from aiohttp import web

from rljob.api.limits import MIB, PROMPT_IMAGE_BYTES
from rljob.core.concurrency import cancel
from rljob.task.agents.apis.base import MODEL, ApiAnswer, Body, Json, Refused, event
from rljob.task.agents.apis.chat import ChatBody
from rljob.task.agents.apis.completions import CompletionBody
from rljob.task.agents.apis.responses import ResponseBody
from rljob.task.agents.episode import AgentEpisode

ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
}
BODY_LIMIT = 32 * MIB + 2 * PROMPT_IMAGE_BYTES
KEEP_ALIVE_SECONDS = 5.0
UNKNOWN_KEY = (
    "this is not the key of a running episode. Make the client within the agent's function, from "
    "its base_url and api_key"
)


def build(episodes: dict[str, AgentEpisode]) -> web.Application:
    """`episodes` are the running ones, by their keys."""

    def episode_of(request: web.Request) -> AgentEpisode:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if episode := episodes.get(key):
            return episode
        body = msgspec.json.encode(_error(Refused(UNKNOWN_KEY, "invalid_api_key"))).decode()
        raise web.HTTPUnauthorized(text=body, content_type="application/json")

    async def models(request: web.Request) -> web.Response:
        episode_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rljob"}
        return _json({"object": "list", "data": [model]})

    async def complete(kind: type[Body], request: web.Request) -> web.StreamResponse:
        episode, data = episode_of(request), await request.read()
        try:
            body = msgspec.json.decode(data, type=kind)
            call = body.call()
        except (msgspec.DecodeError, UnicodeError, RecursionError, Refused) as problem:
            return _json(_error(episode.refuse(Refused(str(problem)))), 400)
        named = request.headers.get("Idempotency-Key", "")
        retry = bool(named) or request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        identity = hashlib.sha256(named.encode(errors="replace") + data).digest()
        answering = episode.answer(call, identity, retry=retry)
        try:
            if body.stream:
                return await _stream(request, body, asyncio.create_task(answering))
            return _json(body.whole(await answering))
        except Refused as refusal:
            return _json(_error(refusal), 400)

    app = web.Application(client_max_size=BODY_LIMIT)
    app.router.add_get("/v1/models", models)
    for path, kind in ROUTES.items():
        app.router.add_post(path, partial(complete, kind))
    return app


async def _stream(
    request: web.Request, body: Body, answering: asyncio.Task[ApiAnswer]
) -> web.StreamResponse:
    """Send the answer as events once it is whole. A refusal that comes soon keeps its status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        while not (await asyncio.wait([answering], timeout=KEEP_ALIVE_SECONDS))[0]:
            await response.prepare(request)
            await response.write(b": keep-alive\n\n")
        events = b"".join(body.events(answering.result()))
        await response.prepare(request)
        await response.write(events)
    except Refused as refusal:
        if not response.prepared:
            raise
        await response.write(event(_error(refusal), "error"))
    except ConnectionError:
        pass  # the agent has gone
    finally:
        await cancel([answering])
    return response


def _error(refusal: Refused) -> Json:
    kind = {"type": "invalid_request_error", "param": None}
    return {"error": {"message": str(refusal), "code": refusal.code} | kind}


def _json(data: Json, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(data), status=status, content_type="application/json"
    )
