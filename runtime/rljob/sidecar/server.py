"""The sidecar's routes: probes, metrics, weights, generation and parsing. Only these reach vLLM."""

import asyncio
import contextlib
import uuid
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rljob.api.limits import MIB, PROMPT_IMAGE_BYTES
from rljob.api.wire import ATTEMPT_HEADER
from rljob.core.concurrency import together
from rljob.core.errors import JobError
from rljob.core.serving import application, error, exposition, send_file
from rljob.sidecar.engine import GENERATE, Engine, EngineDown, served_as, with_images
from rljob.sidecar.metrics import bounded
from rljob.sidecar.replica import Sidecar

BODY_LIMIT = 32 * MIB + 2 * PROMPT_IMAGE_BYTES
SCRAPE_SECONDS = 3.0
"""How long a scrape waits for vLLM's metrics. A frozen one must not cost us our own."""
OPEN_PATHS = ("/healthz", "/readyz", "/engine/healthz", "/metrics")


class GenerateRequest(msgspec.Struct):
    """The coordinator's request for a rollout. Its raw parts go to vLLM unparsed."""

    token_ids: msgspec.Raw
    sampling_params: msgspec.Raw
    interruptible: bool = False
    priority: int = 0
    images: list[Annotated[str, msgspec.Meta(pattern="^data:")]] = []
    """Data URLs. vLLM would fetch any other kind."""


def build(replica: Sidecar, token: str) -> web.Application:
    def probe(passed: bool) -> web.Response:
        if passed:
            return web.Response(text="ok")
        problem = replica.state().problem
        return error(503, problem.message if problem else "waiting for an adapter")

    async def ready(_: web.Request) -> web.Response:
        return probe(replica.ready)

    async def engine_healthy(_: web.Request) -> web.Response:
        return probe(replica.engine_up)

    async def metrics(_: web.Request) -> web.Response:
        engines = ""
        with contextlib.suppress(EngineDown, JobError, TimeoutError):
            async with asyncio.timeout(SCRAPE_SECONDS):
                engines = bounded(await replica.engine.metrics())
        return exposition(replica.metrics.registry, engines)

    async def weights(request: web.Request) -> web.StreamResponse:
        if not (path := replica.store.path(request.match_info["digest"])):
            return error(404, "this replica does not have that adapter")
        return await send_file(request, path, replica.metrics.sent_bytes)

    async def generate(request: web.Request) -> web.StreamResponse:
        try:
            attempt = int(request.headers.get(ATTEMPT_HEADER, ""))
            rollout = msgspec.json.decode(await request.read(), type=GenerateRequest)
        except (ValueError, msgspec.DecodeError) as problem:
            return error(400, f"needs an {ATTEMPT_HEADER} header and a rollout: {problem}")
        if attempt < replica.desired.attempt:
            return error(403, f"attempt {attempt} has been superseded")
        if not replica.ready:
            return probe(False)
        if not (adapter := replica.store.serving.get(request.match_info["name"])):
            return error(409, "this replica does not serve that adapter")
        request_id = uuid.uuid4().hex
        body = {
            "model": served_as(adapter),
            "request_id": request_id,
            "token_ids": rollout.token_ids,
            "sampling_params": rollout.sampling_params,
            "priority": rollout.priority,
            **with_images(rollout.images),
        }
        replica.rollouts[request_id] = adapter.version if rollout.interruptible else None
        try:
            with replica.store.lease(adapter.name):
                return await relay(request, replica.engine, GENERATE, body)
        finally:
            del replica.rollouts[request_id]

    async def parse(request: web.Request) -> web.Response:
        try:
            bodies = msgspec.json.decode(await request.read(), type=list[msgspec.Raw])
            answers = await together(map(replica.engine.derender, bodies))
        except msgspec.DecodeError as problem:
            return error(400, f"needs a list of turns: {problem}")
        except EngineDown as down:
            return error(503, down.message)
        return web.Response(body=msgspec.json.encode(answers), content_type="application/json")

    app = application(token, limit=BODY_LIMIT, open_paths=OPEN_PATHS)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/engine/healthz", engine_healthy)
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/v1/adapters/{digest}", weights)
    app.router.add_post("/v1/adapters/{name}/generate", counted(generate, replica, "rollout"))
    app.router.add_post("/v1/parse", parse)
    return app


def counted(handler: Handler, replica: Sidecar, api: str) -> Handler:
    async def count(request: web.Request) -> web.StreamResponse:
        response = await handler(request)
        replica.metrics.requests.labels(api, response.status).inc()
        return response

    return count


async def relay(
    request: web.Request, engine: Engine, path: str, body: object
) -> web.StreamResponse:
    """Send `body` to vLLM, and stream its answer back as bytes."""
    response = web.StreamResponse()
    try:
        async with engine.forward(path, body) as upstream:
            if upstream.status == 404:
                return error(503, "vLLM has restarted and lost its adapters")
            response.set_status(upstream.status)
            response.content_type = upstream.content_type
            response.content_length = upstream.content_length
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await response.write(chunk)
    except (aiohttp.ClientError, OSError) as problem:
        if not response.prepared:
            return error(503, f"vLLM is not answering: {problem}")
        if request.transport:  # half an answer must not look like a whole one
            request.transport.abort()
    return response
