"""The sidecar's long poll of the coordinator."""

import asyncio
import logging
from typing import NoReturn

import aiohttp

from rljob.api.wire import POLL_SECONDS, Desired, ReplicaState
from rljob.core.concurrency import race
from rljob.core.serving import error_message
from rljob.sidecar.replica import Sidecar

log = logging.getLogger(__name__)


class CoordinatorLink:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url.rstrip("/")
        self._complaint = ""

    async def follow(self, replica: Sidecar) -> NoReturn:
        """Long-poll for the desired state. A change in our own state starts a new poll at once."""

        def changed() -> bool:
            return replica.state() != state

        while True:
            state = replica.state()
            desired = await race(self._poll(state), replica.changes.until(changed))
            if isinstance(desired, Desired):
                replica.want(desired)

    async def _poll(self, state: ReplicaState) -> Desired | None:
        try:
            async with self._session.post(
                f"{self._url}/v1/replicas",
                data=state.model_dump_json(),
                timeout=aiohttp.ClientTimeout(total=5 * POLL_SECONDS, sock_connect=POLL_SECONDS),
            ) as response:
                if response.status == 204:
                    return None
                if response.status != 200:
                    complaint = await error_message(response)
                elif (desired := Desired.model_validate_json(await response.read())).attempt < (
                    state.attempt
                ):
                    complaint = f"attempt {desired.attempt} has been superseded"
                else:
                    self._complaint = ""
                    return desired
        except (aiohttp.ClientError, TimeoutError) as problem:
            complaint = str(problem) or "no answer"
        if complaint != self._complaint:
            log.info("waiting for the coordinator: %s", complaint)
        self._complaint = complaint
        await asyncio.sleep(0.5)
        return None
