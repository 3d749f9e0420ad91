"""Rewards that another server gives: a grader (`url`), or a language model (`judge`)."""

import asyncio
import json
import os
import re
import ssl
from typing import Any

import httpx

from rljob.api.task import Reward
from rljob.core.errors import TRANSIENT_STATUSES, ClassifiedError, JobError, Reason, TransientError
from rljob.core.redact import public_name, redact
from rljob.core.retry import retrying
from rljob.task.rewards.scores import Score, invalid, to_score

FAILED = Reason.REWARD_FAILED
MOST_BYTES = 1 << 20
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
NUMBER = r"(?<![\w.])(-?\d*\.?\d+)(?:\s*(?:/|out of)\s*\d+(?:\.\d+)?)?"


class Unreachable(TransientError):
    """No connection to the server could be made."""


class Grader:
    """The HTTP client of one such reward.

    Each call in flight has an httpx client to itself. One shared client would look through all its
    connections at every request, which is slow with hundreds of them.
    """

    def __init__(self, reward: Reward) -> None:
        self._reward, judge = reward, reward.judge
        self._url = f"{judge.base_url.rstrip('/')}/chat/completions" if judge else str(reward.url)
        self._slots = asyncio.Semaphore(reward.concurrency)
        self._headers = {"Content-Type": "application/json"}
        self._key = os.environ.get(variable := reward.key_variable or "", "").strip()
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        elif variable:
            raise invalid(reward, f"apiKeyEnv names {variable}, which is not set; add it to env")
        self._trusted = ssl.create_default_context()  # the system's certificates, or SSL_CERT_FILE
        try:
            self._idle = [self._new_client()]
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            problem = f"its key or a proxy variable is not usable: {redact(str(error))}"
            raise invalid(reward, problem) from None

    async def close(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._idle))

    async def score(self, body: bytes | None) -> Score:
        """Post one sample. No body means that `extract` found nothing."""
        if body is None:
            return Score(0.0)
        ask = retrying(pause=FIRST_PAUSE, longest=LONGEST_PAUSE, tries=self._reward.retries + 1)
        try:
            # A slot is held through the pauses, so a server in trouble gets less traffic, not more.
            async with self._slots:
                return self._read(await ask(self._ask)(body))
        except ClassifiedError as error:
            problem = f"{public_name(self._url)} {error}"
            return Score(error=problem, unreachable=isinstance(error, Unreachable))

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(headers=self._headers, verify=self._trusted, timeout=None)

    async def _ask(self, body: bytes) -> str:
        seconds, content = self._reward.timeout_seconds, bytearray()
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            async with (
                asyncio.timeout(seconds),
                client.stream("POST", self._url, content=body) as reply,
            ):
                async for chunk in reply.aiter_bytes():
                    content += chunk
                    if len(content) > MOST_BYTES:
                        break
        except (httpx.ConnectError, httpx.ProxyError) as problem:
            raise Unreachable(FAILED, f"takes no connection: {problem}") from None
        except TimeoutError:
            raise TransientError(FAILED, f"gives no answer within {seconds} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as problem:
            raise TransientError(FAILED, f"broke off: {type(problem).__name__}") from None
        finally:
            self._idle.append(client)
        status, text = reply.status_code, content.decode(errors="replace")
        if status < 300:
            return text
        error = TransientError(FAILED, f"answers {status}: {self._quote(text):.300}")
        if (asked := reply.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = float(asked)
        raise error if status >= 500 or status in TRANSIENT_STATUSES else error.permanent()

    def _quote(self, text: str) -> str:
        """A server's words on one line, without the key, which some repeat."""
        return " ".join((text.replace(self._key, "...") if self._key else text).split())

    def _read(self, text: str) -> Score:
        try:
            answer = json.loads(text)
            if self._reward.judge:
                return _verdict(answer["choices"][0], self._reward.judge.pattern or NUMBER)
            return to_score(answer | {"score": answer["score"]})
        except (ValueError, LookupError, TypeError):
            wanted = "a chat completion" if self._reward.judge else 'a JSON object with "score"'
            problem = f"answers {self._quote(text)!r:.200}, not {wanted}"
            raise JobError(FAILED, problem) from None


def _verdict(choice: dict[str, Any], pattern: str) -> Score:
    """The score in a judge's reply."""
    said = str(choice["message"]["content"] or "").rpartition("</think>")[2]
    if choice.get("finish_reason") == "length":
        return Score(error="the judge ran out of tokens; raise args.max_tokens")
    try:
        match = list(re.finditer(pattern, said))[-1]
        return to_score(float(match[match.lastindex or 0]))
    except (IndexError, ValueError):
        return Score(error=f"the judge's reply holds no score: {said[-200:]!r}")
