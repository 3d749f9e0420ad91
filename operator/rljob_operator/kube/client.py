"""All requests to the API server, but for kopf's watches."""

import os
from collections.abc import AsyncIterator
from typing import Any, Self

import aiohttp
import orjson
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from rljob_operator.objects import KINDS, Object

METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
# Without this, a misspelt field of a podTemplate would be dropped in silence.
WRITE = {"fieldManager": "rljob", "fieldValidation": "Strict"}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        """0 when no answer came."""

    @property
    def refused(self) -> bool:
        """Whether the server may well answer the same again. A failing webhook gives 500."""
        return self.status in (400, 403, 413, 422, 500)


class KubeClient:
    def __init__(self, configuration: Configuration) -> None:
        # As for kopf's watches. To look for a proxy would cost each request a thread switch.
        configuration.client_session_kwargs = {"trust_env": False}
        self.configuration = configuration
        self._client = ApiClient(configuration)
        self._client.user_agent = "rljob-operator"

    @classmethod
    async def connect(cls) -> Self:
        configuration = Configuration()
        if path := os.environ.get("KUBECONFIG"):
            await config.load_kube_config(path, client_configuration=configuration)
        else:
            config.load_incluster_config(client_configuration=configuration)
        return cls(configuration)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._request("GET", KINDS[kind].path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(
        self, kind: str, namespace: str | None, *, brief: bool = False, **selectors: str
    ) -> AsyncIterator[Object]:
        query = {"limit": "500", **selectors}
        headers = {"Accept": METADATA_ONLY} if brief else {}
        while True:
            page = await self._request("GET", KINDS[kind].path(namespace), query, headers=headers)
            page["items"] = [item | {"kind": kind} for item in page["items"] or ()]
            yield page
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    async def create(self, body: Object, *, dry_run: bool = False) -> Object:
        path = KINDS[body["kind"]].path(body["metadata"]["namespace"])
        return await self._request(
            "POST", path, WRITE | ({"dryRun": "All"} if dry_run else {}), body
        )

    async def replace(self, body: Object) -> Object:
        return await self._request("PUT", _path(body), WRITE, body)

    async def update(self, body: Object, values: dict[str, Any]) -> Object:
        """Only ever that very object, and not a later one of the same name."""
        patch = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        patch.append({"op": "test", "path": "/metadata/uid", "value": body["metadata"]["uid"]})
        headers = {"Content-Type": "application/json-patch+json"}
        return await self._request("PATCH", _path(body), WRITE, patch, headers)

    async def set_status(self, body: Object, status: Object) -> Object:
        """Fails with 409 if the status was worked out from an outdated RLJob."""
        metadata = {key: body["metadata"][key] for key in ("name", "uid", "resourceVersion")}
        whole = {"apiVersion": KINDS["RLJob"].api_version, "kind": "RLJob", "metadata": metadata}
        query = {"fieldManager": "rljob", "fieldValidation": "Ignore"}
        return await self._request(
            "PUT", f"{_path(body)}/status", query, whole | {"status": status}
        )

    async def delete(self, body: Object, *, force: bool = False, unchanged: bool = False) -> None:
        keys = ("uid", "resourceVersion") if unchanged else ("uid",)
        options = {
            "propagationPolicy": "Background",
            "preconditions": {key: body["metadata"][key] for key in keys},
            **({"gracePeriodSeconds": 0} if force else {}),
        }
        try:
            await self._request("DELETE", _path(body), body=options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Any = None,
        headers: dict[str, str] | None = None,
    ) -> Object:
        _, url, all_headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params=dict(headers or {}),
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._client.call_api(
                method, url, all_headers, body, _request_timeout=aiohttp.ClientTimeout(total=30)
            )
            data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"{method} {path}: {error!r}") from error
        try:
            answer: Object = orjson.loads(data)
        except ValueError:
            # A whole group that the server lacks gets its 404 in plain text.
            status = 404 if response.status == 404 and method == "POST" else 0
            raise ApiError(status, f"{method} {path}: {response.status} {data[:200]!r}") from None
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message", ""))
        return answer


def _path(body: Object) -> str:
    return KINDS[body["kind"]].path(body["metadata"]["namespace"], body["metadata"]["name"])
