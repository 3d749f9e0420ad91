"""Times a vLLM that has no other work, which is the pace that more replicas would approach."""

import time

from rljob.api.wire import IdlePace
from rljob.core.errors import JobError
from rljob.sidecar.engine import Engine

PROMPT = list(range(1, 9))
LENGTHS = (13, 65, 321)
"""Tried in turn. vLLM cuts one short that the context has no room for."""
CLEAR = 6
"""A completion must take so many times as long as a single token, or that one's jitter hides the
passes. On a GPU, a request can cost as much as fifty of them."""
TRIES = 2
"""The first may compile a kernel."""


async def measure(engine: Engine, model: str) -> IdlePace | None:
    """Time a short and a longer completion. A failure here says nothing against the replica."""

    async def timed(tokens: int) -> tuple[float, int]:
        since = time.monotonic()
        reply = await engine.generate(model, PROMPT, max_tokens=tokens, ignore_eos=True, logprobs=0)
        return time.monotonic() - since, len(reply["choices"][0]["token_ids"])

    try:
        short, _ = min([await timed(1) for _ in range(TRIES)])
        for length in LENGTHS:
            long, tokens = min([await timed(length) for _ in range(TRIES)])
            if long >= CLEAR * short or tokens < length:
                break
    except JobError:
        return None
    each = max(0, long - short) / max(1, tokens - 1)
    return IdlePace(request_seconds=max(0, short - each), token_seconds=each)
