"""One request to a replica's sidecar, and the ways in which it fails."""

import asyncio

import aiohttp
import msgspec

from rljob.api.wire import ATTEMPT_HEADER
from rljob.core.errors import TRANSIENT_STATUSES, Reason, Superseded, TransientError
from rljob.core.serving import error_message
from rljob.replicas.replica import Replica


class ReplicaUnavailable(TransientError):
    """A request failed in a way that another try, perhaps on another replica, may not."""

    def __init__(self, message: str, *, crashed: bool = False) -> None:
        super().__init__(Reason.GENERATION_FAILED, message)
        self.crashed = crashed
        """Whether vLLM raised an error of its own, and was not just busy or away."""


class Refusal(Exception):
    """A replica will not take this request, however often it is asked."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def post(
    session: aiohttp.ClientSession, replica: Replica, path: str, body: object, attempt: int
) -> bytes:
    try:
        async with session.post(
            replica.state.url + path,
            data=msgspec.json.encode(body),
            headers={ATTEMPT_HEADER: str(attempt)},
        ) as response:
            if response.ok:
                return await response.read()
            status, message = response.status, await error_message(response)
    except (aiohttp.ClientError, OSError, asyncio.IncompleteReadError) as problem:
        raise ReplicaUnavailable(f"cannot be reached: {problem}") from problem
    if status == 403:
        raise Superseded(message)
    if status in TRANSIENT_STATUSES or status >= 500:
        raise ReplicaUnavailable(message, crashed=status not in TRANSIENT_STATUSES)
    raise Refusal(status, message)
