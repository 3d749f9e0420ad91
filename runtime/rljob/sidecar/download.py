"""Fetches a file of weights from where the coordinator says: from itself, or from a peer."""

import hashlib
import logging
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import aiohttp
from pydantic import ValidationError

from rljob.api.limits import MIB
from rljob.api.wire import POLL_SECONDS, REFERRED, Blob, Referral
from rljob.core.concurrency import together, whole_in_thread
from rljob.core.errors import Reason, TransientError
from rljob.core.serving import SILENT_SECONDS, error_message
from rljob.sidecar.metrics import SidecarMetrics

log = logging.getLogger(__name__)
PEER_SILENT_SECONDS = 10.0
"""How long a peer may send nothing. It is short, since there are others to ask."""
BATCH = 16
"""The chunks, each one read of the socket, that are hashed and written side by side."""


class DownloadFailed(TransientError):
    def __init__(self, message: str) -> None:
        super().__init__(Reason.DOWNLOAD_FAILED, message)


class Withdrawn(DownloadFailed):
    """The coordinator has removed the file, as a newer version has taken its place."""


FAULTS = (DownloadFailed, aiohttp.ClientError, TimeoutError, ValidationError)
"""The errors of a source. Any other OSError is our own disk's."""


class Downloader:
    def __init__(
        self, session: aiohttp.ClientSession, coordinator: str, name: str, metrics: SidecarMetrics
    ) -> None:
        self._session, self._coordinator = session, coordinator
        self._name, self.metrics = name, metrics

    async def fetch(self, blob: Blob, path: Path) -> None:
        """Write the weights to `path`. It fails only if the coordinator or the disk does."""
        began, failed = time.monotonic(), ""
        while referral := await self._ask_coordinator(blob, path, failed):
            try:
                await self._ask_peer(blob, path, referral)
                break
            except FAULTS as fault:
                log.info("%s did not give us %s: %s", referral.peer, path, _describe(fault))
                self.metrics.fetch_failures.labels("peer").inc()
                failed = referral.peer
        self.metrics.fetch_seconds.observe(time.monotonic() - began)

    async def _ask_coordinator(self, blob: Blob, path: Path, failed: str) -> Referral | None:
        """Get the weights from the coordinator, or else return the peer that it names."""
        query = {"replica": self._name, "failed": failed}
        status = None
        try:
            while True:
                async with self._get(self._coordinator, blob, SILENT_SECONDS, query) as response:
                    if (status := response.status) == REFERRED:
                        return Referral.model_validate_json(await response.read())
                    if status != 204:
                        await self._receive(response, blob, path, "coordinator")
                        return None
                query["failed"] = ""
        except FAULTS as fault:
            if status == 404:
                raise Withdrawn(_describe(fault)) from fault
            self.metrics.fetch_failures.labels("coordinator").inc()
            raise DownloadFailed(_describe(fault)) from fault

    async def _ask_peer(self, blob: Blob, path: Path, referral: Referral) -> None:
        async with self._get(referral.url, blob, PEER_SILENT_SECONDS, {}) as response:
            await self._receive(response, blob, path, "peer", referral.seconds)

    def _get(
        self, server: str, blob: Blob, silent_seconds: float, query: dict[str, str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.get(
            f"{server}/v1/adapters/{blob.digest}",
            params=query,
            timeout=aiohttp.ClientTimeout(sock_connect=POLL_SECONDS, sock_read=silent_seconds),
            read_bufsize=4 * MIB,
            allow_redirects=False,
        )

    async def _receive(
        self,
        response: aiohttp.ClientResponse,
        blob: Blob,
        path: Path,
        source: str,
        seconds: float = float("inf"),
    ) -> None:
        """Write and check the weights. The source gets `seconds` in all, our disk any time."""
        if response.status != 200:
            raise DownloadFailed(await error_message(response))
        digest, size, waited = hashlib.sha256(), 0, 0.0
        batch: list[bytes] = []

        def hash_all(chunks: list[bytes]) -> None:
            for chunk in chunks:
                digest.update(chunk)

        with await whole_in_thread(lambda: path.open("wb")) as file:
            since = time.monotonic()
            async for chunk, _ in response.content.iter_chunks():
                waited += time.monotonic() - since
                size += len(chunk)
                self.metrics.received_bytes.labels(source).inc(len(chunk))
                if size > blob.size:
                    raise DownloadFailed(f"it sends more than the adapter's {blob.size} bytes")
                if waited > seconds and size < blob.size:
                    raise DownloadFailed(f"only {size / blob.size:.0%} came in {waited:.0f} s")
                batch.append(chunk)
                if len(batch) == BATCH or size == blob.size:
                    await together(
                        whole_in_thread(use, batch) for use in (hash_all, file.writelines)
                    )
                    batch = []
                since = time.monotonic()
        if digest.hexdigest() != blob.digest:
            raise DownloadFailed("what arrived does not match its digest")


def _describe(fault: Exception) -> str:
    return str(fault) or "no answer"
