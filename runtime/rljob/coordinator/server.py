"""The coordinator's routes, for the operator and the sidecars."""

from aiohttp import web

from rljob.api.wire import PROTOCOL, ReplicaState, Settings
from rljob.coordinator.attempt import Attempt
from rljob.serving import MIB, application, error, read, reply

BODY_LIMIT = 2 * MIB


def build(attempt: Attempt, token: str) -> web.Application:
    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def report(_: web.Request) -> web.Response:
        return reply(attempt.monitor.report())

    async def settings(request: web.Request) -> web.Response:
        attempt.context.configure(await read(request, Settings))
        return reply(attempt.monitor.report())

    async def poll(request: web.Request) -> web.Response:
        state = await read(request, ReplicaState)
        if state.protocol != PROTOCOL:
            message = f"{state.name} speaks protocol {state.protocol}, the trainer {PROTOCOL}"
            attempt.context.warn("ProtocolMismatch", f"{message}. Use images of one release")
            return error(400, message)
        desired = await attempt.pool.poll(state)
        return reply(desired) if desired else web.Response(status=204)

    async def weights(request: web.Request) -> web.StreamResponse:
        if (data := attempt.publisher.weights(request.match_info["digest"])) is None:
            return error(404, "that adapter is no longer wanted")
        response = web.StreamResponse()
        response.content_length = len(data)
        await response.prepare(request)
        for start in range(0, len(data), 4 * MIB):  # else each download buffers a whole copy
            await response.write(memoryview(data)[start : start + 4 * MIB])
        return response

    app = application(token, limit=BODY_LIMIT, open_paths=["/healthz"])
    app.router.add_get("/healthz", healthy)
    app.router.add_get("/v1/report", report)
    app.router.add_put("/v1/settings", settings)
    app.router.add_post("/v1/replicas", poll)
    app.router.add_get("/v1/adapters/{digest}", weights)
    return app
