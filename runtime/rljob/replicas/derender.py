"""Has vLLM parse sampled tokens into a message, which it calls derendering."""

import random
from typing import Any

import aiohttp
import msgspec

from rljob.core.concurrency import Batcher, race
from rljob.core.errors import Reason, SkipRow
from rljob.core.types import Transition
from rljob.replicas.pool import ReplicaPool
from rljob.replicas.requests import Refusal, ReplicaUnavailable, post

Json = dict[str, Any]
PROMPT_TAIL = 32
"""The parsers read the prompt's end, to see whether the template has opened the reasoning."""


class Parser:
    """Any replica can parse any turn, so the turns of all groups travel together."""

    def __init__(self, pool: ReplicaPool, session: aiohttp.ClientSession) -> None:
        self._pool, self._session = pool, session
        self._batcher = Batcher[Json, Json](self._parse_all)

    async def parse(
        self, turn: Transition, tools: list[Json] | None, stop: tuple[str, ...]
    ) -> Json:
        return await self._batcher(request(turn, tools, stop, self._pool.config.template_args))

    async def close(self) -> None:
        await self._batcher.close()

    async def _parse_all(self, bodies: list[Json]) -> list[Json | Exception]:
        pool = self._pool
        while True:
            usable = await pool.changes.until(lambda: [r for r in pool.ready if not r.resting])
            replica = random.choice(usable)
            posted = post(self._session, replica, "/v1/parse", bodies, pool.attempt)
            try:
                if isinstance(answer := await race(posted, replica.cut.wait()), bytes):
                    return list(map(_result, msgspec.json.decode(answer)))
            except ReplicaUnavailable as fault:
                pool.rest(replica, str(fault))
            except Refusal as refusal:
                raise _refused(str(refusal)) from None


def request(
    turn: Transition, tools: list[Json] | None, stop: tuple[str, ...], template_args: Json
) -> Json:
    choice = {"index": 0, "token_ids": turn.tokens.tolist(), "finish_reason": turn.finish}
    chat = {
        "messages": [{"role": "user", "content": ""}],  # required, and not read
        "stop": stop,
        "chat_template_kwargs": template_args,
    }
    return {
        "generate_response": {"choices": [choice]},
        "prompt_token_ids": turn.prompt[-PROMPT_TAIL:].tolist(),
        "chat_request": chat | ({"tools": tools, "tool_choice": "auto"} if tools else {}),
    }


def message(answer: Json) -> Json:
    parsed = answer["choices"][0]["message"]
    parts = {"reasoning_content": parsed.get("reasoning"), "tool_calls": parsed.get("tool_calls")}
    present = {name: part for name, part in parts.items() if part}
    return {"role": "assistant", "content": parsed.get("content") or ""} | present


def _result(answer: Json | str) -> Json | Exception:
    return _refused(answer) if isinstance(answer, str) else message(answer)


def _refused(words: str) -> SkipRow:
    return SkipRow(Reason.PARSER_FAILED, f"vLLM cannot parse it: {words}")
