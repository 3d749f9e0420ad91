"""All requests to the API server, but for kopf's watches."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

Object = dict[str, Any]

METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
# Without this, a misspelt field of a podTemplate would be dropped in silence.
WRITE = {"fieldManager": "rljob", "fieldValidation": "Strict"}
PAGE = 100
"""Objects in a page of a listing. A larger one, with its managedFields, sets the peak of memory."""


class Kind(NamedTuple):
    """Where the API server keeps one kind of object."""

    api_version: str
    plural: str
    selector: str = ""
    """The label of those that are watched. Empty for all."""

    def path(self, namespace: str | None, name: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


@dataclass(eq=False)
class ObjectRef:
    """Names one version of one object."""

    kind: str
    namespace: str
    name: str
    uid: str
    owner: str
    """The UID of the object that it belongs to, or else its own."""
    version: int


class ApiError(Exception):
    """A request has failed. `status` is 0 if no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def too_large(self) -> bool:
        """Whether the object is more than the API server, etcd or the link between them takes."""
        return self.status == 413 or any(w in str(self) for w in ("too large", "larger than max"))


class KubeClient:
    """Reads and writes objects of the given kinds, as plain dictionaries."""

    def __init__(self, configuration: Configuration, kinds: dict[str, Kind]) -> None:
        # As for kopf's watches. To look for a proxy would cost each request a thread switch.
        configuration.client_session_kwargs = {"trust_env": False}
        self.configuration, self._kinds = configuration, kinds
        self._client = ApiClient(configuration)
        self._client.user_agent = "rljob-operator"

    @classmethod
    async def connect(cls, kinds: dict[str, Kind]) -> Self:
        configuration = Configuration()
        if path := os.environ.get("KUBECONFIG"):
            await config.load_kube_config(path, client_configuration=configuration)
        else:
            config.load_incluster_config(client_configuration=configuration)
        return cls(configuration, kinds)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        path = self._kinds[kind].path(namespace, name)
        return await self._request("GET", path, ignore=(404,)) or None

    async def list(
        self, kind: str, namespace: str | None, *, brief: bool = False, **query: str
    ) -> tuple[list[Object], int]:
        """The objects, or with `brief` their metadata, and the listing's version."""
        path, items = self._kinds[kind].path(namespace), []
        headers = {"Accept": METADATA_ONLY} if brief else {}
        while True:
            page = await self._request("GET", path, {"limit": str(PAGE)} | query, headers=headers)
            for item in page["items"] or ():
                item["metadata"].pop("managedFields", None)  # most of its size
                items.append(item | {"kind": kind})
            if "limit" in query or not (more := page["metadata"].get("continue")):
                return items, int(page["metadata"]["resourceVersion"])
            query["continue"] = more

    async def serves(self, kind: str, namespace: str | None) -> bool:
        """Whether the cluster has the kind, and lets us list it."""
        try:
            await self.list(kind, namespace, brief=True, limit="1")
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return False
        return True

    async def create(self, body: Object, *, dry_run: bool = False) -> Object:
        kind, query = self._kinds[body["kind"]], WRITE | ({"dryRun": "All"} if dry_run else {})
        path = kind.path(body["metadata"]["namespace"])
        return await self._request("POST", path, query, {"apiVersion": kind.api_version} | body)

    async def replace(self, body: Object) -> Object:
        kind, metadata = self._kinds[body["kind"]], body["metadata"]
        path = kind.path(metadata["namespace"], metadata["name"])
        return await self._request("PUT", path, WRITE, body)

    async def patch(self, ref: ObjectRef, values: Object) -> Object:
        """Sets values by JSON pointer, in that very object and never a later one of its name."""
        patch = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        patch.append({"op": "test", "path": "/metadata/uid", "value": ref.uid})
        headers = {"Content-Type": "application/json-patch+json"}
        return await self._request("PATCH", self._path(ref), WRITE, patch, headers)

    async def set_status(self, ref: ObjectRef, status: Object) -> Object:
        """Replaces the status. Fails with 409 if the object has changed since `ref`."""
        metadata = {"name": ref.name, "uid": ref.uid, "resourceVersion": str(ref.version)}
        head = {"apiVersion": self._kinds[ref.kind].api_version, "kind": ref.kind}
        body = head | {"metadata": metadata, "status": status}
        query = WRITE | {"fieldValidation": "Ignore"}
        return await self._request("PUT", f"{self._path(ref)}/status", query, body)

    async def delete(self, ref: ObjectRef, *, force: bool = False, unchanged: bool = False) -> None:
        """Deletes that very object, if it still exists. `unchanged` spares a later version."""
        same = {"uid": ref.uid} | ({"resourceVersion": str(ref.version)} if unchanged else {})
        grace = {"gracePeriodSeconds": 0} if force else {}
        options = {"propagationPolicy": "Background", "preconditions": same, **grace}
        await self._request("DELETE", self._path(ref), body=options, ignore=(404, 409))

    def _path(self, ref: ObjectRef) -> str:
        return self._kinds[ref.kind].path(ref.namespace, ref.name)

    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Any = None,
        headers: dict[str, str] | None = None,
        ignore: tuple[int, ...] = (),
    ) -> Object:
        """The server's answer, which is empty for a status in `ignore`."""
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
            answer: Object = msgspec.json.decode(data)
        except msgspec.DecodeError:
            # A whole group that the server lacks gets its 404 in plain text.
            status = 404 if response.status == 404 else 0
            raise ApiError(status, f"{method} {path}: {response.status} {data[:200]!r}") from None
        if response.status in ignore:
            return {}
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message", ""))
        return answer
