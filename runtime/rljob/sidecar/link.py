"""The sidecar's long poll of the coordinator."""

from typing import NoReturn

import aiohttp

from rljob.api.wire import POLL_SECONDS, Desired, ReplicaState
from rljob.core.concurrency import race
from rljob.core.errors import Reason, TransientError
from rljob.core.retry import log_wait, retrying
from rljob.core.serving import error_message
from rljob.sidecar.replica import Sidecar

TIMEOUT = aiohttp.ClientTimeout(total=5 * POLL_SECONDS, sock_connect=POLL_SECONDS)


async def follow_coordinator(
    replica: Sidecar, session: aiohttp.ClientSession, url: str
) -> NoReturn:
    """Long-poll for the desired state. A change in our own state starts a new poll at once."""

    def changed() -> bool:
        return replica.state() != state

    while True:
        state = replica.state()
        poll = retrying(pause=0.5, report=log_wait("the coordinator"))(_poll)
        desired = await race(poll(session, url, state), replica.changes.until(changed))
        if isinstance(desired, Desired):
            replica.want(desired)


async def _poll(session: aiohttp.ClientSession, url: str, state: ReplicaState) -> Desired | None:
    try:
        body = state.model_dump_json()
        async with session.post(f"{url}/v1/replicas", data=body, timeout=TIMEOUT) as response:
            if response.status == 204:
                return None
            if response.status != 200:
                raise TransientError(Reason.TRAINER_UNREACHABLE, await error_message(response))
            desired = Desired.model_validate_json(await response.read())
    except (aiohttp.ClientError, TimeoutError) as problem:
        raise TransientError(Reason.TRAINER_UNREACHABLE, str(problem) or "no answer") from None
    if desired.attempt < state.attempt:
        raise TransientError(Reason.SUPERSEDED, f"attempt {desired.attempt} has been superseded")
    return desired
