"""A child process that serves calls: the parent's side. `child.py` is the other."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any, NoReturn

from rljob.core.processes import keeper
from rljob.core.processes.child import runs_user_code
from rljob.core.processes.rpc import HEADER, P, ProcessLost, Remote, T, T_co, decode

KEEPER_SECONDS = 10
FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


class Process(Remote[T_co]):
    """An object in a child process. Calls run one at a time, in order.

    Whatever the child has started ends with it: it leads a process group, and may have a keeper.
    """

    def __init__(
        self, process: asyncio.subprocess.Process, link: socket.socket, shared: IO[bytes], name: str
    ) -> None:
        self._process, self._link, self._has_keeper = process, link, runs_user_code(name)
        self._shared = shared
        """A file. The child touches it as its heartbeat, and writes there why it aborts."""
        self._turn = asyncio.Lock()
        self._closed = False

    @staticmethod
    async def start(factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "Process[T]":
        """Start a child that serves `factory(*args, **kwargs)`."""
        process = await Process.spawn(factory.__module__)
        await process.construct(factory, *args, **kwargs)
        return process

    @staticmethod
    async def spawn(name: str) -> "Process[Any]":
        """Start a child that waits for `construct`. `name` tells it apart in `ps`."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        shared = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with theirs:
            descriptors = [theirs.fileno(), shared.fileno()]
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "rljob.core.processes.child"),
                *(*map(str, descriptors), name),
                pass_fds=descriptors,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
        return Process(process, ours, shared, name)

    def heartbeat(self) -> int:
        """A number that changes while the child's threads run, unless it runs user code."""
        return 0 if self._shared.closed else os.fstat(self._shared.fileno()).st_mtime_ns

    async def exchange(self, request: bytes) -> bytearray:
        """Make a call. If it is cancelled, it still runs to its end, ahead of later calls."""
        exchange = asyncio.create_task(self._exchange(request))
        exchange.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(exchange)

    async def lost(self) -> NoReturn:
        """Wait for the child to end. Then raise the error that it aborted with, or ProcessLost."""
        code = await self._process.wait()
        if not self._shared.closed and (size := self._shared.tell()):
            decode(os.pread(self._shared.fileno(), size, 0))
        raise ProcessLost(f"its process died ({how_ended(code)})", killed=code in FROM_OUTSIDE)

    async def close(self) -> None:
        if not self._closed:  # only once, as the group's number may be used again
            self._closed = True
            await self._kill()
        await self._process.wait()
        with contextlib.suppress(OSError):  # ends a running call, even if a fork has the other end
            self._link.shutdown(socket.SHUT_RDWR)
        async with self._turn:
            self._link.close()
        self._shared.close()

    async def _kill(self) -> None:
        pid = self._process.pid
        if self._has_keeper and self._process.returncode is None:
            # If we are cancelled meanwhile, the keeper finishes by itself.
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                os.kill(pid, keeper.END)
                os.kill(pid, signal.SIGCONT)
                async with asyncio.timeout(KEEPER_SECONDS):
                    await self._process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    async def _exchange(self, request: bytes) -> bytearray:  # noqa: RET503
        loop = asyncio.get_running_loop()
        async with self._turn:
            with contextlib.suppress(EOFError, ConnectionError):
                if not self._closed:
                    # In one piece, or the child would be woken twice.
                    await loop.sock_sendall(self._link, HEADER.pack(len(request)) + request)
                    return await self._receive(*HEADER.unpack(await self._receive(HEADER.size)))
            await self.lost()

    async def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._link, rest)):
                raise EOFError
            rest = rest[count:]
        return data


def how_ended(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-code, f'signal {-code}')}"
