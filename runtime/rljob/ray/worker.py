"""A trainer pod other than the leader. It runs a Ray node, and rewards for the leader."""

import argparse
import asyncio
import contextlib
import logging
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from rljob.api.errors import EXIT_STOPPED, EXIT_WORKER_LOST
from rljob.api.group import GROUP_PORT, GROUP_TOKEN_VARIABLE, Hello, Welcome
from rljob.core import serving
from rljob.core.concurrency import race, stop_on_signals
from rljob.core.errors import ClassifiedError, Reason, TransientError
from rljob.core.processes.process import Process
from rljob.core.retry import log_wait, retrying
from rljob.learner.distributed.links import listen
from rljob.ray import link, spread
from rljob.ray.node import Node, NodeConfig

log = logging.getLogger("rljob.ray")
RETRY_SECONDS = 1


@dataclass
class WorkerPod:
    """Joins the leader, and serves it for one attempt."""

    leader: str
    attempt: int
    name: str
    host: str
    token: str = field(repr=False)
    scratch: Path
    termination_log: Path | None = None

    async def run(self, stop: asyncio.Event) -> int:
        """Serve until the leader goes. The exit code is never 0, as Kueue would keep its place."""

        async def rest(seconds: float) -> None:
            await race(asyncio.sleep(seconds), stop.wait())

        @retrying(pause=RETRY_SECONDS, report=log_wait(f"the leader at {self.leader}"), sleep=rest)
        async def join(session: aiohttp.ClientSession) -> int:
            try:
                return EXIT_STOPPED if stop.is_set() else await self._join(session, stop)
            except (aiohttp.ClientError, OSError) as error:
                refused = getattr(error, "status", None) == 401
                problem = "it refuses this pod's token" if refused else "it cannot be reached"
                raise TransientError(Reason.TRAINER_UNREACHABLE, problem) from None

        app = serving.application(self.token, limit=sys.maxsize, open_paths=["/healthz"])
        spread.SiteServer(self.scratch).add_routes(app)
        async with (
            serving.serve(app, listen(self.host, GROUP_PORT)),
            serving.client(self.token) as session,
        ):
            code = await join(session)
        return EXIT_STOPPED if stop.is_set() else code

    async def _join(self, session: aiohttp.ClientSession, stop: asyncio.Event) -> int:
        """Serve the leader, and return the exit code."""
        hello = Hello(name=self.name, attempt=self.attempt, url=serving.url(self.host, GROUP_PORT))
        address = self.leader + link.JOIN
        async with session.ws_connect(address, heartbeat=link.HEARTBEAT_SECONDS) as socket:
            await socket.send_str(hello.model_dump_json())

            async def announce_stop() -> None:
                await stop.wait()
                log.info("told to stop: staying until the leader has saved a checkpoint")
                with contextlib.suppress(ConnectionError):
                    await socket.send_str(link.LEAVING)
                await asyncio.Event().wait()

            code: int = await race(self._follow(socket), announce_stop())
            return code

    async def _follow(self, socket: aiohttp.ClientWebSocketResponse) -> int:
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
            problem = "it is of an earlier attempt, or has all its workers"
            raise TransientError(Reason.TRAINER_UNREACHABLE, problem)
        code: int = await race(until_closed(), self._run_node(welcome))
        return code

    async def _run_node(self, welcome: Welcome) -> int:
        token = link.ray_token(self.token, self.attempt)
        config = NodeConfig(self.host, self.scratch / "ray", welcome.ranks, token, welcome.head)
        try:
            node = await Process.start(Node, config)
            try:
                log.info("joined the Ray cluster at %s", welcome.head)
                problem = await node.call(Node.watch)
            finally:
                await node.close()
        except ClassifiedError as error:
            problem = error.message
        log.error("this pod's Ray node has failed: %s", problem)
        if self.termination_log:  # the log's own last lines are the other helpers' complaints
            self.termination_log.write_text(problem)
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
        return await WorkerPod(**vars(args), token=token, scratch=scratch).run(stop_on_signals())

    with tempfile.TemporaryDirectory(prefix="rljob-", ignore_cleanup_errors=True) as scratch:
        code = asyncio.run(start(Path(scratch)))
    sys.exit(code)


if __name__ == "__main__":
    main()
