"""Rewards that another server gives: a grader (`url`), or a language model (`judge`)."""

import asyncio
import json
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.request import getproxies

import aiohttp

from rljob.api.task import Reward
from rljob.core.concurrency import together
from rljob.core.errors import TRANSIENT_STATUSES, ClassifiedError, JobError, Reason, TransientError
from rljob.core.redact import public_name
from rljob.core.retry import retrying
from rljob.task.rewards.scores import Score, to_score

UNREACHABLE = "takes no connection"
MOST_BYTES = 1 << 20
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
NUMBER = r"(?<![\w.])(-?\d*\.?\d+)(?:\s*(?:/|out of)\s*\d+(?:\.\d+)?)?"


class Grader:
    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        judge = reward.judge
        self._url = f"{judge.base_url.rstrip('/')}/chat/completions" if judge else str(reward.url)
        self._slots = asyncio.Semaphore(reward.concurrency)
        self._session: aiohttp.ClientSession | None = None
        self._key = ""

    def start(self) -> None:
        headers = {"Content-Type": "application/json"}
        if variable := self._reward.key_variable:
            if not (key := os.environ.get(variable, "").strip()):
                problem = f"apiKeyEnv names {variable}, which is not set; add it to env"
                raise JobError(Reason.INVALID_REWARD, f"reward {self._reward.name}: {problem}")
            headers["Authorization"] = f"Bearer {key}"
            self._key = key
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=self._reward.timeout_seconds),
            trust_env=bool(getproxies().keys() & {"http", "https"}),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def score(self, bodies: Iterable[bytes | None]) -> list[Score]:
        """No body means that `extract` found nothing."""
        return await together(map(self._score, bodies))

    async def _score(self, body: bytes | None) -> Score:
        if body is None:
            return Score(0.0)
        ask = retrying(pause=FIRST_PAUSE, longest=LONGEST_PAUSE, tries=self._reward.retries + 1)
        try:
            # A slot is held through the pauses, so a server in trouble gets less traffic, not more.
            async with self._slots:
                return self._read(await ask(self._ask)(body))
        except ClassifiedError as error:
            return Score(error=f"{public_name(self._url)} {error}")

    async def _ask(self, body: bytes) -> str:
        try:
            status, asked, text = await self._post(body)
        except (aiohttp.ClientError, OSError) as problem:
            raise TransientError(Reason.REWARD_FAILED, self._explain(problem)) from None
        if status < 300:
            return text
        error = TransientError(Reason.REWARD_FAILED, f"answers {status}: {self._quote(text):.300}")
        error.retry_after = asked
        raise error if status >= 500 or status in TRANSIENT_STATUSES else error.permanent()

    def _quote(self, text: str) -> str:
        """A server's words on one line, without the key, which some repeat."""
        return " ".join((text.replace(self._key, "...") if self._key else text).split())

    def _explain(self, error: Exception) -> str:
        if isinstance(error, aiohttp.ClientConnectorError):
            return f"{UNREACHABLE}: {error}"
        if isinstance(error, TimeoutError):
            return f"gives no answer within {self._reward.timeout_seconds} s"
        return f"broke off: {type(error).__name__}"

    async def _post(self, body: bytes) -> tuple[int, float, str]:
        """The status, the seconds that the server asks us to wait, and the body."""
        assert self._session
        async with self._session.post(self._url, data=body, allow_redirects=False) as response:
            content = bytearray()
            while len(content) <= MOST_BYTES and (chunk := await response.content.readany()):
                content += chunk
            asked = response.headers.get("Retry-After", "")
            wait = float(asked) if asked.isdecimal() else 0.0
            return response.status, wait, content.decode(errors="replace")

    def _read(self, text: str) -> Score:
        try:
            answer = json.loads(text)
            if self._reward.judge:
                return _verdict(answer["choices"][0], self._reward.judge.pattern or NUMBER)
            return to_score(answer | {"score": answer["score"]})
        except (ValueError, LookupError, TypeError):
            wanted = "a chat completion" if self._reward.judge else 'a JSON object with "score"'
            problem = f"answers {self._quote(text)!r:.200}, not {wanted}"
            return Score(error=f"{public_name(self._url)} {problem}")


def _verdict(choice: dict[str, Any], pattern: str) -> Score:
    said = str(choice["message"]["content"] or "").rpartition("</think>")[2]
    if choice.get("finish_reason") == "length":
        return Score(error="the judge ran out of tokens; raise args.max_tokens")
    try:
        match = list(re.finditer(pattern, said))[-1]
        return to_score(float(match[match.lastindex or 0]))
    except (IndexError, ValueError):
        return Score(error=f"the judge's reply holds no score: {said[-200:]!r}")
