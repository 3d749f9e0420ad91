"""Warning events, read on demand. To watch a whole cluster's events would cost far more."""

import asyncio
import logging
from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from rljob_operator.kube.client import ApiError, KubeClient

log = logging.getLogger(__name__)

FRESH_SECONDS = 4


class WarningEvent(NamedTuple):
    """An Event, which sorts by time."""

    time: datetime
    message: str
    reason: str


EventsByUID = dict[str, list[WarningEvent]]


class WarningLister:
    """Lists the events that `selector` picks. A listing serves its namespace for a few seconds."""

    def __init__(self, kube: KubeClient, selector: str) -> None:
        self._kube, self._selector = kube, selector
        self._listings: dict[str, asyncio.Task[EventsByUID]] = {}

    async def of(self, namespace: str) -> EventsByUID:
        """The events, newest first. A failed listing gives none, so as not to hold up a status."""
        if namespace not in self._listings:
            later = asyncio.get_running_loop().call_later
            task = self._listings[namespace] = asyncio.create_task(self._list(namespace))
            task.add_done_callback(lambda _: later(FRESH_SECONDS, self._listings.pop, namespace))
        try:
            return await self._listings[namespace]
        except ApiError as error:
            log.warning("Cannot list the events of %s: %s", namespace, error)
            return {}

    async def _list(self, namespace: str) -> EventsByUID:
        events: EventsByUID = defaultdict(list)
        for body in (await self._kube.list("Event", namespace, fieldSelector=self._selector))[0]:
            time = body.get("lastTimestamp") or body["metadata"]["creationTimestamp"]
            text = body.get("message", ""), body.get("reason", "")
            event = WarningEvent(datetime.fromisoformat(time), *text)
            events[body["involvedObject"].get("uid")].append(event)
        return {uid: sorted(each, reverse=True) for uid, each in events.items()}
