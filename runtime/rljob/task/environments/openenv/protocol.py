"""OpenEnv's protocol: `GET /schema`, and a WebSocket at `/ws` for each episode."""

import base64
import contextlib
import functools
import json
import ssl
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
import msgspec
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rljob.core.errors import TRANSIENT_STATUSES, is_lasting
from rljob.core.redact import redact
from rljob.task.environments.failures import EnvironmentFailed, NoSession

CONNECT_SECONDS, CLOSE_SECONDS = 10, 5
MOST_BYTES = 100 << 20
"""Of one message, as in OpenEnv's own client."""
UNSENDABLE_REFUSAL = "Unable to serialize unknown type"
"""OpenEnv 0.10 ends the session with these words when an action's own validator refuses it."""
_certificates = functools.cache(ssl.create_default_context)  # the system's, or SSL_CERT_FILE


class StepResult(msgspec.Struct):
    """The server's answer to a reset or an action."""

    observation: dict[str, Any]
    reward: bool | float | None = None
    done: bool = False


class InvalidMessage(EnvironmentFailed):
    """A message is not valid. The text says why, in words for the policy."""

    ends_session = False


class Server:
    """An OpenEnv server, at its base URL or at that of its WebSocket."""

    def __init__(self, url: str) -> None:
        self.name, self._headers = redact(url), {}
        try:
            parts = urlsplit(url)
            _ = parts.port
        except ValueError:
            raise self.failure("is not a URL: its host or its port is malformed") from None
        self._secure = parts.scheme in ("https", "wss")
        user, _at, host = parts.netloc.rpartition("@")
        self._base = host + parts.path.rstrip("/").removesuffix("/ws")
        self._query = f"?{parts.query}" if parts.query else ""
        if user:
            login = unquote(user if ":" in user else f"{user}:").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def failure(
        self, problem: str, kind: type[EnvironmentFailed] = EnvironmentFailed
    ) -> EnvironmentFailed:
        return kind(f"{self.name} {redact(' '.join(problem.split())):.500}")

    def action_schema(self) -> dict[str, Any]:
        """The JSON schema of its actions."""
        url, trusted = self._url("http", "schema"), _certificates()
        with self._connecting():
            reply = httpx.get(url, headers=self._headers, verify=trusted, timeout=CONNECT_SECONDS)
        if reply.status_code != 200:
            raise self._bad_status(reply.status_code, "GET /schema")
        try:
            return dict(reply.json()["action"])
        except (ValueError, LookupError, TypeError):
            problem = f"is not an OpenEnv server: GET /schema answers {reply.text!r:.80}"
            raise self.failure(problem) from None

    @contextlib.contextmanager
    def session(self) -> Iterator["Session"]:
        with contextlib.ExitStack() as stack:
            with self._connecting():
                opening = connect(
                    self._url("ws", "ws"),
                    ssl=_certificates() if self._secure else None,
                    additional_headers=self._headers,
                    open_timeout=CONNECT_SECONDS,
                    ping_interval=None,  # a server that is busy with a step may answer none
                    max_size=MOST_BYTES,
                )
                session = Session(self, stack.enter_context(opening))
            stack.callback(session.end)
            yield session

    def _url(self, scheme: str, route: str) -> str:
        return f"{scheme}{'s' * self._secure}://{self._base}/{route}{self._query}"

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except InvalidStatus as error:
            raise self._bad_status(error.response.status_code, "a WebSocket at /ws") from None
        except (OSError, httpx.HTTPError, WebSocketException) as error:
            kind = EnvironmentFailed if is_lasting(error) else NoSession
            raise self.failure(f"takes no connection: {error}", kind) from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise self.failure(f"is not a URL: {error}") from None

    def _bad_status(self, status: int, request: str) -> EnvironmentFailed:
        problem = f"answers {status} to {request}"
        if status >= 500 or status in TRANSIENT_STATUSES:
            return self.failure(problem, NoSession)
        if status == 404:
            problem += ". Give an OpenEnv server's base URL, or that of its /ws"
        return self.failure(problem)


class Session:
    """One episode's connection. A thread answers the server's pings while the policy samples."""

    def __init__(self, server: Server, socket: ClientConnection) -> None:
        self._server, self._socket = server, socket

    def reset(self, arguments: dict[str, Any]) -> StepResult:
        try:
            return self._ask("reset", arguments)
        except InvalidMessage as refusal:
            raise self._server.failure(f"refuses the reset: {refusal}") from None

    def step(self, action: dict[str, Any]) -> StepResult:
        return self._ask("step", action)

    def end(self) -> None:
        """Wait for the server to hang up, which it does once it has room for the next session."""
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            self._socket.send('{"type": "close"}')
            self._socket.recv(CLOSE_SECONDS)

    def _ask(self, kind: str, data: dict[str, Any]) -> StepResult:
        with contextlib.suppress(ConnectionClosed):  # it may have said why
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        try:
            text = self._socket.recv()
        except ConnectionClosed as closed:
            raise self._server.failure(f"broke off during {kind}: {closed}") from None
        try:
            reply = json.loads(text)
            if reply["type"] == "error":
                raise self._error(kind, reply["data"])
            return msgspec.convert(reply["data"], StepResult)
        except (ValueError, LookupError, TypeError):
            problem = f"answers {kind} with {text!r:.200}, which is not an observation"
            raise self._server.failure(problem) from None

    def _error(self, kind: str, error: dict[str, Any]) -> EnvironmentFailed:
        code, message = error["code"], str(error["message"])
        if code == "CAPACITY_REACHED":
            return self._server.failure(f"has no free session: {message}", NoSession)
        if code == "VALIDATION_ERROR":
            faults = error.get("errors") or []
            reasons = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in faults]
            return InvalidMessage("; ".join(reasons) or message)
        if code == "SESSION_ERROR" and UNSENDABLE_REFUSAL in message:
            refusal = InvalidMessage("a value is not allowed")
            refusal.ends_session = True
            return refusal
        return self._server.failure(f"fails in {kind}: {message} ({code})")
