"""Calls into a child process, as pickles over a socket pair that only the two hold."""

import asyncio
import contextlib
import ctypes
import io
import os
import pickle
import signal
import socket
import struct
import sys
import tempfile
import threading
import traceback
from typing import IO, Any, NoReturn, Self

from rljob.api.errors import JobError
from rljob.core.types import SkipRow
from rljob.learner.results import RankLost

HEADER = struct.Struct("<Q")
PR_SET_PDEATHSIG = 1
LARGE_BYTES = 1 << 22
_aborting = threading.Lock()


class ChildError(Exception):
    """The call raised in the child. The message is its traceback."""


class ChildDied(Exception):
    pass


class _Reply(io.RawIOBase):
    """The next `size` bytes of a blocking socket. A read gives up the GIL once, however long."""

    def __init__(self, link: socket.socket, size: int) -> None:
        self._link, self._left = link, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._link.recv_into(memoryview(buffer)[: self._left], 0, socket.MSG_WAITALL)
        self._left -= count
        return count


class _Pieces(list[memoryview]):
    """A file for a pickler, which hands over a large string of bytes without copying it."""

    def write(self, piece: bytes) -> None:
        self.append(pickle.PickleBuffer(piece).raw())


class Child:
    """The parent's end. Calls run one at a time, in order."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        link: socket.socket,
        last_words: IO[bytes],
        leads: bool,
    ) -> None:
        self._process, self._link = process, link
        self._last_words, self._leads = last_words, leads
        self._turn = asyncio.Lock()
        self._killed = False

    @classmethod
    async def start(cls, module: str, *, leads: bool = False) -> Self:
        """Run `python -m module`, which must call `serve`.

        If it `leads` a process group, `kill` also ends whatever it has started.
        """
        ours, theirs = socket.socketpair()
        last_words = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with theirs:
            descriptors = [theirs.fileno(), last_words.fileno()]
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, *map(str, descriptors)),
                pass_fds=descriptors,
                stdin=asyncio.subprocess.DEVNULL,
                start_new_session=leads,
            )
        return cls(process, ours, last_words, leads)

    async def call(self, method: str, *args: Any) -> Any:
        """A cancelled call still runs to its end in the child, ahead of later calls."""
        exchange = asyncio.create_task(self._exchange(pickle.dumps((method, args), protocol=5)))
        exchange.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(exchange)

    async def _exchange(self, request: bytes) -> Any:
        async with self._turn:
            try:
                if self._killed:
                    raise EOFError
                result, error = await _exchange(self._link, request)
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                raise ChildDied(await self.ended()) from None
        if error:
            raise error
        return result

    async def ended(self) -> str:
        """Wait for the child to end, and say how it did. If it called `abort`, raise that error."""
        code = await self._process.wait()
        if not self._last_words.closed and self._last_words.tell():
            raise pickle.loads(os.pread(self._last_words.fileno(), self._last_words.tell(), 0))
        return f"exit code {code}" if code >= 0 else f"killed by {signal.Signals(-code).name}"

    async def kill(self) -> None:
        if self._leads:
            self._leads = False  # its number may be used again
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
        self._killed = True
        with contextlib.suppress(OSError):  # ends a running call, even if a fork has the other end
            self._link.shutdown(socket.SHUT_RDWR)
        async with self._turn:
            self._link.close()
        self._last_words.close()


async def _exchange(link: socket.socket, request: bytes) -> Any:
    loop = asyncio.get_running_loop()

    async def receive(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await loop.sock_recv_into(link, rest)):
                raise EOFError
            rest = rest[count:]
        return data

    link.setblocking(False)
    await loop.sock_sendall(link, HEADER.pack(len(request)))
    await loop.sock_sendall(link, request)
    (size,) = HEADER.unpack(await receive(HEADER.size))
    if size <= LARGE_BYTES:
        return pickle.loads(await receive(size))
    link.setblocking(True)  # here it would stall the loop, and be held twice
    return await asyncio.to_thread(pickle.load, io.BufferedReader(_Reply(link, size)))


def end_with_parent(number: signal.Signals) -> None:
    """Have this process get the signal when its parent dies, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def abort(error: Exception) -> NoReturn:
    """End this child from any of its threads, and have the parent raise `error`."""
    _aborting.acquire()
    os.write(int(sys.argv[2]), pickle.dumps(error))
    os._exit(1)


def _receive(stream: io.BufferedIOBase) -> bytes | None:
    """None if the parent has gone, even in the middle of a request."""
    if len(header := stream.read(HEADER.size)) < HEADER.size:
        return None
    (size,) = HEADER.unpack(header)
    request = stream.read(size)
    return request if len(request) == size else None


def serve(target: object) -> None:
    """The child's end: answer calls to `target`'s methods until the parent goes away."""
    # The parent decides when we stop: it may still want a checkpoint after a SIGTERM.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    end_with_parent(signal.SIGKILL)
    for descriptor in sys.argv[1:]:
        os.set_inheritable(int(descriptor), False)
    with (
        contextlib.suppress(ConnectionError),  # a killed parent's socket closes before we are told
        socket.socket(fileno=int(sys.argv[1])) as link,
        link.makefile("rwb") as stream,
    ):
        while request := _receive(stream):
            method, args = pickle.loads(request)
            reply: tuple[Any, Exception | None]
            try:
                reply = getattr(target, method)(*args), None
            except (JobError, RankLost, SkipRow) as error:
                reply = None, error
            except Exception:
                reply = None, ChildError(traceback.format_exc())
            pickle.dump(reply, pieces := _Pieces(), protocol=5)
            stream.write(HEADER.pack(sum(map(len, pieces))))
            stream.writelines(pieces)
            stream.flush()
