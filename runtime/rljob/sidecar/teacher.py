"""The process beside a teacher's vLLM. It wants the job's token, and passes on only two routes."""

import argparse
import asyncio
import contextlib
import logging
import socket
from typing import NoReturn

import aiohttp
import msgspec
from aiohttp import web

from rljob.api.limits import MIB
from rljob.api.wire import ENGINE_PORT, TEACHER_PORT
from rljob.core import serving
from rljob.core.concurrency import race, stop_on_signals
from rljob.core.errors import JobError
from rljob.sidecar.engine import Engine, EngineDown
from rljob.sidecar.replica import DRAIN_SECONDS, STALL_SECONDS
from rljob.sidecar.watchdog import watch

log = logging.getLogger(__name__)
MODELS, COMPLETIONS = "/v1/models", "/v1/completions"
OPEN_PATHS = ("/healthz", "/readyz", "/engine/healthz")
BODY_LIMIT = 32 * MIB
WARM_UP = {"prompt": [0, 1], "max_tokens": 1, "prompt_logprobs": 0}


class TeacherEngine(Engine):
    """A client for the two routes of a teacher's vLLM."""

    async def models(self) -> bytes:
        return await self._call("GET", MODELS)

    async def complete(self, body: object) -> tuple[int, bytes]:
        """The status and the body of vLLM's answer."""
        try:
            async with self.forward(COMPLETIONS, body) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, OSError) as problem:
            raise EngineDown("vLLM is not answering") from problem


class TeacherSidecar:
    """Knows whether its vLLM works, and passes requests on while it does."""

    def __init__(self, engine: TeacherEngine, stall_seconds: float) -> None:
        self._engine, self._stall_seconds = engine, stall_seconds
        self._fault: str | None = "vLLM is starting"
        self._draining = False

    def application(self, token: str) -> web.Application:
        app = serving.application(token, limit=BODY_LIMIT, open_paths=OPEN_PATHS)
        app.router.add_get("/readyz", self._ready)
        app.router.add_get("/engine/healthz", self._engine_healthy)
        app.router.add_get(MODELS, self._forward)
        app.router.add_post(COMPLETIONS, self._forward)
        return app

    async def run(self) -> NoReturn:
        """Follow one vLLM process after another. A frozen one fails its probe, and is restarted."""
        while True:
            try:
                await race(watch(self._engine, tuple, self._stall_seconds), self._warm_up())
            except EngineDown as down:
                if not self._fault:
                    log.warning("%s: %s", down.reason, down.message)
                    self._fault = down.message
            await asyncio.sleep(0.25)

    async def drain(self) -> None:
        """Take no more requests, and let the running ones end."""
        self._draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while self._engine.running:
                    await asyncio.sleep(0.1)

    async def _warm_up(self) -> None:
        status, _ = await self._engine.complete(WARM_UP)
        if status >= 500:  # a refusal is left for the coordinator to meet, which ends the job
            raise EngineDown(f"vLLM answers with status {status}")
        log.info("vLLM is ready")
        self._fault = None
        await asyncio.Event().wait()

    @property
    def _unready(self) -> str | None:
        return "this replica is stopping" if self._draining else self._fault

    async def _ready(self, _: web.Request) -> web.Response:
        return _probe(self._unready)

    async def _engine_healthy(self, _: web.Request) -> web.Response:
        return _probe(self._fault)

    async def _forward(self, request: web.Request) -> web.Response:
        if self._unready:
            return _probe(self._unready)
        try:
            if request.path == MODELS:
                status, body = 200, await self._engine.models()
            else:
                status, body = await self._engine.complete(msgspec.Raw(await request.read()))
        except (EngineDown, JobError) as problem:
            return serving.error(503, problem.message)
        return web.Response(status=status, body=body, content_type="application/json")


def _probe(problem: str | None) -> web.Response:
    return serving.error(503, problem) if problem else web.Response(text="ok")


async def run(
    engine: str,
    token: str,
    sock: socket.socket,
    stop: asyncio.Event,
    stall_seconds: float = STALL_SECONDS,
) -> None:
    """Serve until `stop`, then drain."""
    sidecar = TeacherSidecar(client := TeacherEngine(engine), stall_seconds)

    async def drain_when_told() -> None:
        await stop.wait()
        await sidecar.drain()

    try:
        async with serving.serve(sidecar.application(token), sock):
            await race(sidecar.run(), drain_when_told())
    finally:
        await client.close()


def main() -> None:
    parser = argparse.ArgumentParser("rljob.sidecar.teacher", description="Guards one teacher.")
    add = parser.add_argument
    add("--engine", default=f"http://127.0.0.1:{ENGINE_PORT}", help="vLLM's URL or Unix socket")
    add("--port", type=int, default=TEACHER_PORT)
    add("--fd", type=int, help="an inherited listening socket, in place of --port")
    args = parser.parse_args()
    token = serving.prepare_process()

    async def start() -> None:
        await run(args.engine, token, serving.listener(args.port, args.fd), stop_on_signals())

    asyncio.run(start())


if __name__ == "__main__":
    main()
