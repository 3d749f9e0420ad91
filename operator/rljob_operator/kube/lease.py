"""Leader election. One operator works, and any others stand by."""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from datetime import UTC, datetime

from rljob_operator.kube.client import ApiError, KubeClient, Object

log = logging.getLogger(__name__)


class Lease:
    """This process's claim on a Lease that lasts for `seconds`."""

    def __init__(self, kube: KubeClient, namespace: str, name: str, seconds: int) -> None:
        self._kube, self._seconds, self._period = kube, seconds, seconds / 7.5
        self._address = {"namespace": namespace, "name": name}
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._seen: tuple[str, float] = ("", 0)

    async def acquire(self) -> None:
        while not await self._claim():
            await asyncio.sleep(self._period)

    async def hold(self) -> None:
        """Renews the lease for ever. Raises TimeoutError well before another could take it."""
        while True:
            async with asyncio.timeout(self._seconds * 0.8):
                await asyncio.sleep(self._period)
                await self.acquire()

    async def release(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._kube.get("Lease", **self._address)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(lease | {"spec": {}})

    async def _claim(self) -> bool:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        try:
            lease = await self._kube.get("Lease", **self._address)
            if lease is None:
                await self._kube.create({"kind": "Lease", "metadata": self._address, "spec": spec})
            elif self._is_free(lease):
                await self._kube.replace(lease | {"spec": spec})
            else:
                return False
        except ApiError as error:
            log.warning("Cannot claim the lease: %s", error)
            return False
        return True

    def _is_free(self, lease: Object) -> bool:
        """Whether we may take it. Expiry is timed on our clock, since the holder's may differ."""
        spec, version = lease["spec"], lease["metadata"]["resourceVersion"]
        if version != self._seen[0]:
            self._seen = version, time.monotonic()
        expired = time.monotonic() - self._seen[1] > spec.get("leaseDurationSeconds", 0)
        return expired or spec.get("holderIdentity") in (None, "", self._identity)
