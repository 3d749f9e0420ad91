"""The coordinator's view of the trainer's other pods. It never imports Ray itself."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from aiohttp import web

from rljob.api.group import GROUP_PORT, Hello, Welcome
from rljob.api.limits import MIB
from rljob.api.workload import Trainer
from rljob.core import serving
from rljob.core.concurrency import Changes, Supervisor
from rljob.core.errors import Reason, Superseded, TransientError
from rljob.core.learner import Learner
from rljob.core.notices import Notices
from rljob.core.processes.process import Process
from rljob.core.workspace import Workspace
from rljob.learner.distributed.links import listen
from rljob.ray import link
from rljob.ray.head import RayDriver
from rljob.ray.node import NodeConfig
from rljob.ray.spread import send_workspace
from rljob.task.code.sites import Site

log = logging.getLogger(__name__)
BLAME_SECONDS = 3
"""How long an error waits for word that a pod's death has caused it."""


class PodLost(TransientError):
    """A worker's pod has gone, and the attempt with it."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.WORKER_LOST, message)


class PodLeft(PodLost):
    """A worker was told to stop, and stayed until the steps so far were saved."""


class Leader:
    """Gathers the workers of one attempt, and ends the attempt when one of them goes."""

    def __init__(
        self,
        trainer: Trainer,
        attempt: int,
        notices: Notices,
        supervisor: Supervisor,
        host: str,
        token: str,
        scratch: Path,
    ) -> None:
        self._attempt, self._notices, self._supervisor = attempt, notices, supervisor
        self._token, self._scratch, self._wanted = token, scratch, trainer.replicas - 1
        ray_token = link.ray_token(token, attempt)
        self._node = NodeConfig(host, scratch / "ray", max(trainer.gpus, 1), ray_token)
        self._changes, self._halt = Changes(), asyncio.Event()
        self._head: str | None = None
        self._workers: list[Hello] = []
        self._leaving: str | None = None
        self._loss: PodLost | None = None

    async def start_learner(self) -> Process[Learner]:
        driver = await Process.start(RayDriver, self._node)
        self._head = await driver.call(RayDriver.head)
        self._changes.notify()
        return driver

    async def spread(self, workspace: Workspace) -> list[Site]:
        """Wait for all workers, send each the workspace, and return their pods."""
        await self._changes.until(lambda: len(self._workers) == self._wanted)
        urls = [worker.url for worker in self._workers]
        return await send_workspace(self._session, urls, workspace, self._scratch)

    async def oversee(
        self, run: Callable[[asyncio.Event], Coroutine[Any, Any, bool]], stop: asyncio.Event
    ) -> bool:
        """Call `run` while gathering the workers, which end when it does."""
        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: self._halt.set())
        app = serving.application(self._token, limit=MIB)
        app.router.add_get(link.JOIN, self._join)
        self._show_progress()
        async with (
            serving.client(self._token) as self._session,
            serving.serve(app, listen(self._node.host, GROUP_PORT)),
        ):
            try:
                complete = await run(self._halt)
            except Exception as error:
                if self._workers and not isinstance(error, Superseded):
                    await self._changes.within(BLAME_SECONDS, lambda: self._loss)
                    if self._loss:
                        raise self._loss from None
                raise
            finally:
                stopping.cancel()
                self._loss = self._loss or PodLost("")  # from here on, their leaving is no news
        if not complete and not stop.is_set():
            raise PodLeft(f"worker {self._leaving} was told to stop")
        return complete

    async def _join(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=link.HEARTBEAT_SECONDS)
        await socket.prepare(request)
        hello, attempt = Hello.model_validate_json(await socket.receive_str()), self._attempt
        if hello.attempt != attempt or len(self._workers) == self._wanted:
            await socket.send_str(Welcome(attempt=attempt).model_dump_json())
            return socket

        async def welcome() -> None:
            head = await self._changes.until(lambda: self._head)
            welcome = Welcome(attempt=attempt, head=head, ranks=self._node.ranks)
            with contextlib.suppress(ConnectionError):
                await socket.send_str(welcome.model_dump_json())

        log.info("worker %s has joined", hello.name)
        self._workers.append(hello)
        self._show_progress()
        self._supervisor.spawn(welcome())
        try:
            async for message in socket:
                if message.data == link.LEAVING:
                    log.info("worker %s was told to stop", hello.name)
                    self._leaving = self._leaving or hello.name
                    self._halt.set()
        finally:
            if not self._loss:
                silent = isinstance(socket.exception(), TimeoutError)
                how = "has stopped answering" if silent else "has ended"
                self._loss = PodLost(f"worker {hello.name} {how}")
                self._supervisor.fail(self._loss)
                self._changes.notify()
        return socket

    def _show_progress(self) -> None:
        if (joined := len(self._workers)) < self._wanted:
            message = f"waiting for the trainer's workers: {joined} of {self._wanted} have joined"
            self._notices.hold(Reason.WAITING_FOR_WORKERS, message)
        else:
            self._notices.release(Reason.WAITING_FOR_WORKERS)
        self._changes.notify()
