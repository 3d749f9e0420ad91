"""Typed calls to an object in another process.

    tokenizer = await Process.start(Tokenizer, model, commit)
    tokens = await tokenizer.call(Tokenizer.render, prompt)

The caller names the method itself, so mypy checks the arguments and the result. Requests and
replies are pickles, so only a peer that may run our code is ever connected.
"""

import asyncio
import contextlib
import io
import os
import pickle
import struct
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar

from rljob.core.errors import ClassifiedError, Crash, Reason, TransientError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")

HEADER = struct.Struct("<Q")
"""The length of the request or reply that follows it on a socket."""


class ProcessLost(TransientError):
    """The other process has died, hung, or cannot be reached."""

    def __init__(self, message: str, *, killed: bool = False) -> None:
        super().__init__(Reason.TRAINER_CRASHED, message)
        self.killed = killed
        """Whether it got SIGKILL or SIGTERM, which come from outside and not from its own code."""


class Remote(ABC, Generic[T_co]):
    """The caller's handle on an object in another process. Each subclass is a transport."""

    async def call(
        self, method: Callable[Concatenate[T_co, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        result: R = decode(await self.exchange(encode(method, *args, **kwargs)))
        return result

    async def construct(
        self: "Remote[Any]", factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> "Remote[T]":
        """Have a new process make the object that it is to serve. A failure ends the process."""
        try:
            await self.call(Constructor.construct, factory, args, kwargs)
        except BaseException:
            await self.close()
            raise
        return self

    @abstractmethod
    async def exchange(self, request: bytes) -> bytes | bytearray:
        """Send a request and return its reply, or raise ProcessLost."""

    @abstractmethod
    async def close(self) -> None:
        """End the object, even in the middle of a call."""


class Connection(Remote[T_co]):
    """An object that lives as long as a connection to a Unix socket, one call at a time."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def exchange(self, request: bytes) -> bytes:
        try:
            self._writer.write(HEADER.pack(len(request)) + request)
            (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            return await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ProcessLost("its process died") from None

    async def close(self) -> None:
        self._writer.close()


@contextlib.asynccontextmanager
async def deadline(seconds: float | None) -> AsyncIterator[None]:
    """Count a process as lost if the calls in this block take longer."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise ProcessLost(f"no answer within {seconds:g} s") from None


def encode(method: Callable[..., object], *args: object, **kwargs: object) -> bytes:
    return pickle.dumps((method.__name__, args, kwargs), protocol=5)


def encode_error(error: Exception) -> bytes:
    return pickle.dumps((None, error))


def decode(reply: bytes | bytearray) -> Any:
    """Return a reply's result, or raise its error."""
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


class Constructor:
    """What a new process serves first."""

    target: object = None

    def construct(self, factory: Callable[..., object], args: Any, kwargs: Any) -> None:
        self.target = factory(*args, **kwargs)


def _classified(error: BaseException) -> Exception:
    if not isinstance(error, Exception):
        raise error
    return error if isinstance(error, ClassifiedError) else Crash(error)


Explain = Callable[[BaseException], Exception]
"""Gives the error that the caller gets, for one that a method raised."""


def answer(target: object, request: bytes, explain: Explain = _classified) -> bytes:
    """Make the call that a request describes, and return the reply."""
    try:
        name, args, kwargs = pickle.loads(request)
        return pickle.dumps((getattr(target, name)(*args, **kwargs), None), protocol=5)
    except BaseException as error:
        return encode_error(explain(error))


def answer_next(target: object, stream: io.BufferedIOBase, explain: Explain = _classified) -> bool:
    """Answer the next call on a socket's stream. False means that the caller has gone."""
    if len(header := stream.read(HEADER.size)) < HEADER.size:
        return False
    (size,) = HEADER.unpack(header)
    if len(request := stream.read(size)) < size:
        return False
    pid = os.getpid()
    reply = answer(target, request, explain)
    if os.getpid() != pid:
        _end_fork(reply)
    stream.writelines([HEADER.pack(len(reply)), reply])
    stream.flush()
    return True


def _end_fork(reply: bytes) -> NoReturn:
    """End a fork that has run past the end of the user's code. Only its parent may answer."""
    if error := pickle.loads(reply)[1]:
        traceback.print_exception(error)
    sys.stdout.flush()
    os._exit(1 if error else 0)
