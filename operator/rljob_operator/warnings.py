"""Warning events, read on demand. To watch a whole cluster's events would cost far more."""

import asyncio
import time

from rljob_operator.kube import Kube
from rljob_operator.objects import Object, dig

FRESH_SECONDS = 4
NOISE = ("FailedScheduling", "Unhealthy", "BackOff", "Failed", "DNSConfigForming")
SELECTOR = ",".join(
    ["type=Warning", "involvedObject.kind!=RLJob", *(f"reason!={reason}" for reason in NOISE)]
)


class Warnings:
    """One listing serves all of a namespace's jobs for a few seconds."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._lock = asyncio.Lock()
        self._listings: dict[str, tuple[float, dict[str, list[Object]]]] = {}

    async def about(self, namespace: str, uids: list[str]) -> list[Object]:
        async with self._lock:
            oldest = time.monotonic() - FRESH_SECONDS
            self._listings = {key: had for key, had in self._listings.items() if had[0] > oldest}
            if namespace not in self._listings:
                events = await self._list(namespace)
                self._listings[namespace] = time.monotonic(), events
            events = self._listings[namespace][1]
        return [event for uid in uids for event in events.get(uid, ())]

    async def _list(self, namespace: str) -> dict[str, list[Object]]:
        events: dict[str, list[Object]] = {}
        async for page in self._kube.pages("Event", namespace, fieldSelector=SELECTOR):
            for event in page["items"]:
                uid = dig(event, "involvedObject", "uid")
                summary = {
                    "uid": uid,
                    "reason": event.get("reason", ""),
                    "message": event.get("message", ""),
                    "time": event.get("lastTimestamp") or event["metadata"]["creationTimestamp"],
                }
                events.setdefault(uid, []).append(summary)
        return events
