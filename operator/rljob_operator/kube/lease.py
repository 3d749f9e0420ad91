"""Leader election. One operator works, and any others stand by."""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from datetime import UTC, datetime

from rljob_operator.config import OperatorConfig
from rljob_operator.kube.client import ApiError, KubeClient
from rljob_operator.objects import KINDS, Object

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, config: OperatorConfig, kube: KubeClient) -> None:
        self._config = config
        self._kube = kube
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._period = config.lease_seconds / 7.5
        self._seen: tuple[str, float] = ("", 0)

    async def acquire(self) -> None:
        while not await self._claim():
            await asyncio.sleep(self._period)

    async def hold(self) -> None:
        """Raises TimeoutError well before another operator could take the lease."""
        while True:
            async with asyncio.timeout(self._config.lease_seconds * 0.8):
                await asyncio.sleep(self._period)
                await self.acquire()

    async def release(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                lease = await self._read()
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.replace(lease | {"spec": {}})

    async def _read(self) -> Object | None:
        return await self._kube.get("Lease", self._config.namespace, self._config.name)

    async def _claim(self) -> bool:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._config.lease_seconds,
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        try:
            lease = await self._read()
            if lease is None:
                metadata = {"name": self._config.name, "namespace": self._config.namespace}
                head = {"apiVersion": KINDS["Lease"].api_version, "kind": "Lease"}
                await self._kube.create(head | {"metadata": metadata, "spec": spec})
            elif self._is_free(lease):
                await self._kube.replace(lease | {"spec": spec})
            else:
                return False
        except ApiError as error:
            log.warning("Cannot claim the lease: %s", error)
            return False
        return True

    def _is_free(self, lease: Object) -> bool:
        """Expiry is timed on our own clock, since the holder's may differ."""
        spec, version = lease["spec"], lease["metadata"]["resourceVersion"]
        if version != self._seen[0]:
            self._seen = version, time.monotonic()
        expired = time.monotonic() - self._seen[1] > spec.get("leaseDurationSeconds", 0)
        return expired or spec.get("holderIdentity") in (None, "", self._identity)
