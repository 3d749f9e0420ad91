"""Rewards and environments in a worker's pod.

They are the processes that would run in the leader's. Each has a WebSocket that carries its calls,
and so has each episode. Closing that ends it.
"""

import asyncio
import contextlib
import os
import pickle
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from rljob.api.limits import MIB
from rljob.core.concurrency import cancel, together
from rljob.core.processes.rpc import ProcessLost, Remote, T_co, encode_error
from rljob.core.workspace import Workspace
from rljob.task.code.sites import Site

WORKSPACE, PROCESS, EPISODE = "/v1/workspace", "/v1/process", "/v1/episode"
CLOSE_SECONDS = 2


async def send_workspace(
    session: aiohttp.ClientSession, urls: list[str], workspace: Workspace, scratch: Path
) -> list[Site]:
    """Give every pod the very files and packages that the leader has."""

    async def send(url: str, archive: str) -> Site:
        with Path(archive).open("rb") as file:
            async with session.put(url + WORKSPACE, data=file, raise_for_status=True) as response:
                return RemoteSite(session, url, *pickle.loads(await response.read()))

    if not urls:
        return []
    with tempfile.NamedTemporaryFile(dir=scratch) as archive:
        await asyncio.to_thread(_archive, workspace, archive.name)
        return await together(send(url, archive.name) for url in urls)


def _archive(workspace: Workspace, archive: str) -> None:
    """Write a tar file, following links: they lead to volumes that a worker does not have."""
    with tarfile.open(archive, "w", dereference=True) as tar:
        for name, root in (("code", workspace.code), ("packages", workspace.packages)):
            for folder, below, files in os.walk(root, followlinks=True):
                above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}
                below[:] = [one for one in below if Path(folder, one).resolve() not in above]
                for path in (Path(folder), *(Path(folder, file) for file in files)):
                    if os.access(path, os.R_OK) and (path.is_file() or path.is_dir()):
                        tar.add(path, Path(name, path.relative_to(root)), recursive=False)


class RemoteSite(Site):
    """A worker's pod as a site: the leader's end."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, workspace: Workspace, sockets: str
    ) -> None:
        super().__init__(workspace, sockets)
        self._session, self._url = session, url

    async def spawn(self, name: str) -> Remote[Any]:
        return await self._dial(PROCESS, name)

    async def connect(self, address: str) -> Remote[Any]:
        return await self._dial(EPISODE, address)

    async def _dial(self, route: str, target: str) -> Remote[Any]:
        try:
            socket = await self._session.ws_connect(
                self._url + route,
                params={"to": target},
                max_msg_size=0,
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_SECONDS),
            )
        except aiohttp.ClientError as error:
            raise ConnectionError(f"{self._url}: {type(error).__name__}") from None
        return Relayed(socket)


class Relayed(Remote[T_co]):
    """An object in a worker's pod, called through that pod's WebSocket."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def exchange(self, request: bytes) -> bytes:
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            await self._socket.send_bytes(request)
            if (reply := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
                return bytes(reply.data)
        raise ProcessLost("its pod cannot be reached")

    async def close(self) -> None:
        await self._socket.close()


class SiteServer:
    """A worker's pod as a site: the worker's end."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._site = Site(Workspace(scratch / "code", scratch / "packages"), str(scratch))

    def add_routes(self, app: web.Application) -> None:
        app.router.add_put(WORKSPACE, self._workspace)
        app.router.add_get(PROCESS, self._process)
        app.router.add_get(EPISODE, self._episode)

    async def _workspace(self, request: web.Request) -> web.Response:
        with tempfile.TemporaryFile(dir=self._scratch) as archive:
            async for chunk in request.content.iter_chunked(4 * MIB):
                await asyncio.to_thread(archive.write, chunk)
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                await asyncio.to_thread(tar.extractall, self._scratch, filter="data")
        return web.Response(body=pickle.dumps((self._site.workspace, self._site.sockets)))

    async def _process(self, request: web.Request) -> web.WebSocketResponse:
        return await _relay(request, await self._site.spawn(request.query["to"]))

    async def _episode(self, request: web.Request) -> web.WebSocketResponse:
        try:
            remote = await self._site.connect(request.query["to"])
        except OSError:
            raise web.HTTPBadGateway from None
        return await _relay(request, remote)


async def _relay(request: web.Request, remote: Remote[Any]) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=0)

    async def answer(data: bytes) -> None:
        try:
            reply = await remote.exchange(data)
        except ProcessLost as loss:
            reply = encode_error(loss)
        await socket.send_bytes(bytes(reply))

    running: list[asyncio.Task[None]] = []
    try:
        await socket.prepare(request)
        async for message in socket:  # it goes on reading, to see the close that ends a hung call
            running = [asyncio.create_task(answer(message.data))]
    finally:
        await asyncio.shield(asyncio.gather(remote.close(), cancel(running)))
    return socket
