"""Warning events, read on demand. To watch a whole cluster's events would cost far more."""

import asyncio
import logging

from rljob_operator.kube.client import ApiError, KubeClient
from rljob_operator.objects import Object, dig

log = logging.getLogger(__name__)

FRESH_SECONDS = 4
NOISE = ("FailedScheduling", "Unhealthy", "BackOff", "Failed", "DNSConfigForming")
SELECTOR = ",".join(
    ["type=Warning", "involvedObject.kind!=RLJob", *(f"reason!={reason}" for reason in NOISE)]
)


class WarningEvents:
    """One listing serves all of a namespace's jobs for a few seconds."""

    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._listings: dict[str, asyncio.Task[dict[str, list[Object]]]] = {}

    async def about(self, namespace: str, uids: list[str]) -> list[Object]:
        """Nothing if the listing fails, which must not hold up a status."""
        if namespace not in self._listings:
            later = asyncio.get_running_loop().call_later
            task = self._listings[namespace] = asyncio.create_task(self._list(namespace))
            task.add_done_callback(lambda _: later(FRESH_SECONDS, self._listings.pop, namespace))
        try:
            events = await self._listings[namespace]
        except ApiError as error:
            log.warning("Cannot list the events of %s: %s", namespace, error)
            return []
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
