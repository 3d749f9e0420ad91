"""A trainer pod other than the leader. It lends the leader a Ray node, and room for rewards."""

import argparse
import asyncio
import contextlib
import logging
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from aiohttp import web

from rljob.api.errors import EXIT_STOPPED, EXIT_WORKER_LOST
from rljob.api.group import GROUP_TOKEN_VARIABLE, Hello, Welcome
from rljob.core import serving
from rljob.core.concurrency import race, stop_on_signals
from rljob.core.process import Child, ChildDied, ChildError
from rljob.ray import link, spread
from rljob.ray.node import NodeConfig

log = logging.getLogger("rljob.ray")
RETRY_SECONDS = 1


@dataclass
class WorkerPod:
    leader: str
    attempt: int
    name: str
    host: str
    token: str = field(repr=False)
    scratch: Path
    termination_log: Path | None = None

    async def run(self, stop: asyncio.Event) -> int:
        """Returns the exit code. Never 0: Kueue keeps the place of a pod that has succeeded."""

        async def healthy(_: web.Request) -> web.Response:
            return web.Response(text="ok")

        app = serving.application(self.token, limit=sys.maxsize, open_paths=["/healthz"])
        app.router.add_get("/healthz", healthy)
        spread.SiteServer(self.scratch).add_routes(app)
        async with (
            serving.serve(app, link.listener(self.host)),
            serving.client(self.token) as session,
        ):
            code, said = None, None
            while code is None and not stop.is_set():
                try:
                    code = await self._visit(session, stop)
                    problem = "it is of an earlier attempt, or has all its workers"
                except (aiohttp.ClientError, OSError) as error:
                    refused = getattr(error, "status", None) == 401
                    problem = "it refuses this pod's token" if refused else "it cannot be reached"
                if code is None:
                    if problem != said:
                        log.info("waiting for the leader at %s: %s", self.leader, said := problem)
                    await race(asyncio.sleep(RETRY_SECONDS), stop.wait())
        return EXIT_STOPPED if code is None or stop.is_set() else code

    async def _visit(self, session: aiohttp.ClientSession, stop: asyncio.Event) -> int | None:
        """None if the leader that answered is not ours, which may yet come."""
        hello = Hello(name=self.name, attempt=self.attempt, url=link.url(self.host))
        address = self.leader + link.JOIN
        async with session.ws_connect(address, heartbeat=link.HEARTBEAT_SECONDS) as socket:
            await socket.send_str(hello.model_dump_json())

            async def give_notice() -> None:
                await stop.wait()
                log.info("told to stop: staying until the leader has saved a checkpoint")
                with contextlib.suppress(ConnectionError):
                    await socket.send_str(link.LEAVING)
                await asyncio.Event().wait()

            code: int | None = await race(self._follow(socket), give_notice())
            return code

    async def _follow(self, socket: aiohttp.ClientWebSocketResponse) -> int | None:
        async def until_closed() -> int:
            async for _ in socket:
                pass
            log.info("the leader has ended, or cannot be reached")
            return EXIT_WORKER_LOST

        first = await socket.receive()
        if first.type is not aiohttp.WSMsgType.TEXT:
            return await until_closed()
        welcome = Welcome.model_validate_json(first.data)
        if welcome.attempt > self.attempt:
            log.info("attempt %d has taken over from this one", welcome.attempt)
            return EXIT_WORKER_LOST
        if welcome.head is None:
            return None
        code: int = await race(until_closed(), self._lend_node(welcome))
        return code

    async def _lend_node(self, welcome: Welcome) -> int:
        token = link.ray_token(self.token, self.attempt)
        place = NodeConfig(self.host, self.scratch / "ray", welcome.ranks, token, welcome.head)
        node = await Child.start("rljob.ray.node", leads=True)
        try:
            await node.call("start", place)
            log.info("joined the Ray cluster at %s", welcome.head)
            problem = await node.call("watch")
        except (ChildDied, ChildError) as error:
            problem = str(error)
        finally:
            await node.kill()
        log.error("this pod's Ray node has failed: %s", problem)
        if self.termination_log:  # the log's own last lines are the other helpers' complaints
            self.termination_log.write_text(problem.strip().splitlines()[-1])
        return 1


def main() -> None:
    parser = argparse.ArgumentParser("rljob.ray.worker", description="One more pod for a trainer.")
    add = parser.add_argument
    add("--leader", required=True, help="the leader's URL")
    add("--attempt", type=int, required=True)
    add("--name", required=True, help="this pod's name")
    add("--host", required=True, help="this pod's IP address")
    add("--termination-log", type=Path, help="gets the cause of a failure")
    args = parser.parse_args()
    token = serving.prepare_process(GROUP_TOKEN_VARIABLE)

    async def start(scratch: Path) -> int:
        worker = WorkerPod(
            args.leader, args.attempt, args.name, args.host, token, scratch, args.termination_log
        )
        return await worker.run(stop_on_signals())

    with tempfile.TemporaryDirectory(prefix="rljob-", ignore_cleanup_errors=True) as scratch:
        code = asyncio.run(start(Path(scratch)))
    sys.exit(code)


if __name__ == "__main__":
    main()
