"""The HTTP client of a service that the user names: a grader, a judge or a teacher."""

import asyncio
import os
import ssl

import httpx

from rljob.core.errors import TRANSIENT_STATUSES, Reason, TransientError
from rljob.core.redact import redact

MOST_BYTES = 1 << 20


class Unreachable(TransientError):
    """No connection to the server could be made."""


class BadStatus(TransientError):
    """The server has answered with an error."""

    status: int

    @property
    def may_pass(self) -> bool:
        return self.status >= 500 or self.status in TRANSIENT_STATUSES


def api_key(variable: str | None) -> str:
    """The key in that variable, if one is named. Raises a ValueError if it is not set."""
    if not (key := os.environ.get(variable or "", "").strip()) and variable:
        raise ValueError(f"apiKeyEnv names {variable}, which is not set; add it to env")
    return key


class Service:
    """Sends requests, whose errors get `reason`.

    Each call in flight has an httpx client to itself. One shared client would look through all its
    connections at every request, which is slow with hundreds of them.
    """

    def __init__(self, key: str, reason: Reason, *, inside: bool = False) -> None:
        """Raises a ValueError if it cannot be used.

        A service `inside` the job is reached with no proxy, and by a new connection each time, so
        that a Kubernetes Service shares the requests out over all its pods.
        """
        self._key, self._reason, self._inside = key, reason, inside
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._headers |= {"Connection": "close"} if inside else {}
        self._trusted = ssl.create_default_context()  # the system's certificates, or SSL_CERT_FILE
        try:
            self._idle = [self._new_client()]
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            problem = f"its key or a proxy variable is not usable: {redact(str(error))}"
            raise ValueError(problem) from None

    async def close(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._idle))

    async def ask(
        self, url: str, body: bytes | None, seconds: float, most_bytes: int = MOST_BYTES
    ) -> str:
        """Post the body, or with none get the URL. Every failure raises a TransientError."""
        content, method = bytearray(), "GET" if body is None else "POST"
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            async with asyncio.timeout(seconds), client.stream(method, url, content=body) as reply:
                async for chunk in reply.aiter_bytes():
                    content += chunk
                    if len(content) > most_bytes:
                        break
        except (httpx.ConnectError, httpx.ProxyError) as problem:
            raise Unreachable(self._reason, f"takes no connection: {problem}") from None
        except TimeoutError:
            raise TransientError(self._reason, f"gives no answer within {seconds} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as problem:
            raise TransientError(self._reason, f"broke off: {type(problem).__name__}") from None
        finally:
            self._idle.append(client)
        text = content.decode(errors="replace")
        if reply.status_code < 300:
            return text
        error = BadStatus(self._reason, f"answers {reply.status_code}: {self.quote(text):.300}")
        error.status = reply.status_code
        if (asked := reply.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = float(asked)
        raise error

    def quote(self, text: str) -> str:
        """A server's words on one line, without the key, which some repeat."""
        return " ".join((text.replace(self._key, "...") if self._key else text).split())

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._headers, verify=self._trusted, timeout=None, trust_env=not self._inside
        )
