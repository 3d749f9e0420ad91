"""The coordinator's view of the trainer's other pods. It never imports Ray itself."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from aiohttp import web

from rljob.api.group import Hello, Welcome
from rljob.coordinator.context import Context, Superseded
from rljob.core import serving
from rljob.core.concurrency import Changes, race
from rljob.core.process import Child
from rljob.ray import link
from rljob.ray.node import NodeConfig
from rljob.ray.spread import send_workspace
from rljob.task.code.sites import Site
from rljob.task.code.workspace import Workspace

log = logging.getLogger(__name__)
WAITING = "WaitingForWorkers"
BLAME_SECONDS = 3
"""A pod's death breaks many things at once. This long is allowed for word of the death itself."""


class PodLost(Exception):
    """A worker's pod has gone, and the attempt with it."""


class PodLeft(PodLost):
    """It gave notice, so the steps so far have been saved."""


class Leader:
    def __init__(self, context: Context, host: str, token: str, scratch: Path) -> None:
        self._context, self._token, self._scratch = context, token, scratch
        trainer = context.spec.trainer
        self._wanted = trainer.replicas - 1
        ray_token = link.ray_token(token, context.attempt)
        self._place = NodeConfig(host, scratch / "ray", max(trainer.gpus, 1), ray_token)
        self._changes = Changes()
        self._head: str | None = None
        self._workers: list[Hello] = []
        self._leaving: str | None = None
        self._loss: PodLost | None = None

    async def start_learner(self) -> Child:
        child = await Child.start("rljob.ray.head", leads=True)

        async def open_head() -> None:
            self._head = await child.call("open", self._place)
            self._changes.notify()

        self._context.spawn(open_head())
        await asyncio.sleep(0)  # so that it is the child's first call
        return child

    async def spread(self, workspace: Workspace) -> list[Site]:
        """The workers' pods, once each has joined and has a copy of the workspace."""
        await self._changes.until(lambda: len(self._workers) == self._wanted)
        urls = [worker.url for worker in self._workers]
        return await send_workspace(self._session, urls, workspace, self._scratch)

    async def oversee(
        self, run: Callable[[asyncio.Event], Coroutine[Any, Any, bool]], stop: asyncio.Event
    ) -> bool:
        """Like `run(stop)`, with the workers. They end when this does."""
        halt = asyncio.Event()

        async def halt_when_told() -> None:
            await race(stop.wait(), self._changes.until(lambda: self._leaving))
            halt.set()
            await asyncio.Event().wait()

        async with self._open():
            try:
                complete = bool(await race(run(halt), halt_when_told()))
            except Superseded:
                raise
            except Exception:
                await self._changes.within(BLAME_SECONDS if self._workers else 0, self._lost)
                if self._loss:
                    raise self._loss from None
                raise
        if not complete and not stop.is_set():
            raise PodLeft(f"worker {self._leaving} was told to stop")
        return complete

    def _lost(self) -> PodLost | None:
        return self._loss

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        app = serving.application(self._token, limit=serving.MIB)
        app.router.add_get(link.JOIN, self._join)
        self._count()
        async with (
            serving.client(self._token) as self._session,
            serving.serve(app, link.listener(self._place.host)),
        ):
            try:
                yield
            finally:
                self._loss = self._loss or PodLost()  # from here on, their leaving is no news

    async def _join(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=link.HEARTBEAT_SECONDS)
        await socket.prepare(request)
        hello, attempt = (
            Hello.model_validate_json(await socket.receive_str()),
            self._context.attempt,
        )
        if hello.attempt != attempt or len(self._workers) == self._wanted:
            await socket.send_str(Welcome(attempt=attempt).model_dump_json())
            return socket

        async def welcome() -> None:
            head = await self._changes.until(lambda: self._head)
            welcome = Welcome(attempt=attempt, head=head, ranks=self._place.ranks)
            with contextlib.suppress(ConnectionError):
                await socket.send_str(welcome.model_dump_json())

        log.info("worker %s has joined", hello.name)
        self._workers.append(hello)
        self._count()
        self._context.spawn(welcome())
        try:
            async for message in socket:
                if message.data == link.LEAVING:
                    log.info("worker %s was told to stop", hello.name)
                    self._leaving = self._leaving or hello.name
                    self._changes.notify()
        finally:
            if not self._loss:
                silent = isinstance(socket.exception(), TimeoutError)
                how = "has stopped answering" if silent else "has ended"
                self._loss = PodLost(f"worker {hello.name} {how}")
                self._context.fail(self._loss)
                self._changes.notify()
        return socket

    def _count(self) -> None:
        if (joined := len(self._workers)) < self._wanted:
            message = f"waiting for the trainer's workers: {joined} of {self._wanted} have joined"
            self._context.hold(WAITING, message)
        else:
            self._context.release(WAITING)
        self._changes.notify()
