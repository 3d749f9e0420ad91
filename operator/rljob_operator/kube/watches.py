"""kopf's watches feed the cache. A periodic listing mends what they miss, and finds dead ones."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import kopf

from rljob_operator.config import OperatorConfig
from rljob_operator.kube.cache import Cache, vanished, version
from rljob_operator.kube.client import ApiError, KubeClient
from rljob_operator.objects import UID_LABEL, WATCHED, Object

log = logging.getLogger(__name__)

DEAD_AFTER = 2
"""Listings that found news, with no word from the watch. One alone may be a gap that has closed."""


class Watches:
    def __init__(self, config: OperatorConfig, kube: KubeClient, cache: Cache) -> None:
        self._config = config
        self._kube = kube
        self._cache = cache
        self._scopes: list[str | None] = [*config.watch_namespaces] or [None]
        self.can_list = False
        self._misses = Counter[tuple[str, str | None]]()

    @property
    def dead(self) -> list[str]:
        return sorted({kind for (kind, _), count in self._misses.items() if count >= DEAD_AFTER})

    async def watch(self, started: Callable[[], None]) -> None:
        async def starting(**_: Any) -> None:
            started()

        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # so that a Role is enough
        settings.queueing.idle_timeout = 0.1
        settings.watching.chunk_size = 200
        settings.watching.connect_timeout = 10
        settings.watching.reconnect_backoff = 1
        settings.watching.server_timeout = 300
        settings.watching.client_timeout = 310
        kopf.on.startup(registry=registry)(starting)
        kopf.on.login(registry=registry)(self._login)
        for kind, resource in WATCHED.items():
            group, _, api_version = resource.api_version.rpartition("/")
            if kind != "RLJob":
                settings.watching.label_selectors[group, api_version, resource.plural] = UID_LABEL
            # Only `on.event`: kopf's other handlers write to the object, or add a finalizer.
            handle = kopf.on.event(
                group, api_version, resource.plural, id=kind, param=kind, registry=registry
            )
            handle(self._receive)
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not self._config.watch_namespaces,
            namespaces=self._config.watch_namespaces,
        )

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        configuration = self._kube.configuration
        header = await configuration.get_api_key_with_prefix("BearerToken")
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=header.split()[-1] if header else None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    async def _receive(self, *, event: Any, param: Any = None, **_: Any) -> None:
        body = event["object"] | {"kind": param}
        scope = body["metadata"]["namespace"] if self._config.watch_namespaces else None
        self._misses.pop((param, scope), None)
        if event["type"] == "DELETED":
            self._cache.remove(body)
        else:
            self._cache.store(body)

    async def wait_for_crd(self) -> None:
        """kopf looks for a kind once, and Helm creates the CRD together with the operator."""
        while True:
            try:
                await anext(self._kube.pages("RLJob", self._scopes[0], brief=True, limit="1"))
                self.can_list = True
                return
            except ApiError as error:
                log.warning("Cannot list RLJobs yet: %s", error)
                await asyncio.sleep(2)

    async def resync_forever(self, enqueue: Callable[[str], None]) -> None:
        while True:
            await asyncio.sleep(self._config.resync_seconds)
            try:
                await self.sync(grace=min(10, self._config.resync_seconds))
            except ApiError as error:
                log.warning("Resync failed: %s", error)
            for body in self._cache.bodies("RLJob"):
                enqueue(body["metadata"]["uid"])

    async def sync(self, grace: float) -> None:
        """Bring the cache up to now. The watches have `grace` seconds to do that by themselves."""
        lacking = {
            (kind, scope): await self._compare(kind, scope)
            for kind in WATCHED
            for scope in self._scopes
        }
        end = time.monotonic() + grace
        while any(lacking.values()) and time.monotonic() < end:
            await asyncio.sleep(0.1)
            for bodies in lacking.values():
                bodies[:] = [body for body in bodies if not self._cache.knows(body)]
        for (kind, scope), bodies in lacking.items():
            if bodies:
                log.warning("The watch of %s missed %d changes", kind, len(bodies))
                self._misses[kind, scope] += 1
            for body in bodies:
                await self._mend(body)

    async def _compare(self, kind: str, scope: str | None) -> list[Object]:
        """What the cache has yet to hear of. A deletion counts as the object's next version."""
        selectors = {} if kind == "RLJob" else {"labelSelector": UID_LABEL}
        listed, as_of = [], 0
        async for page in self._kube.pages(kind, scope, brief=True, **selectors):
            as_of = version(page)
            listed += [_identity(item, version(item)) for item in page["items"]]
        known = (b for b in self._cache.bodies(kind) if scope in (None, b["metadata"]["namespace"]))
        gone = [_identity(body, version(body) + 1) for body in vanished(known, listed, as_of)]
        return [body for body in listed if not self._cache.knows(body)] + gone

    async def _mend(self, body: Object) -> None:
        metadata = body["metadata"]
        current = await self._kube.get(body["kind"], metadata["namespace"], metadata["name"])
        if current and _identity(current, version(body)) == body:
            self._cache.store(current)
        else:
            self._cache.remove(body)


def _identity(body: Object, at: int) -> Object:
    metadata = body["metadata"]
    labels = {UID_LABEL: metadata.get("labels", {}).get(UID_LABEL)}
    kept = {key: metadata[key] for key in ("name", "namespace", "uid")}
    return {"kind": body["kind"], "metadata": kept | {"resourceVersion": at, "labels": labels}}
