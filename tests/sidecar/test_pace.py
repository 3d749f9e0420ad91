"""A replica's timing of itself, on a clock that the engine moves."""

import random
from types import SimpleNamespace

import pytest

from rljob.sidecar import pace


@pytest.mark.parametrize(
    ("request_seconds", "token_seconds", "room", "most_tokens"),
    [
        (0.2, 0.004, 4096, 321),
        (0.032, 0.0037, 4096, 65),
        (0.02, 0.05, 4096, 13),
        (0.2, 0.015, 50, 50),
    ],
    ids=["a GPU with an adapter", "a GPU", "a CPU", "a short context"],
)
async def test_a_requests_jitter_does_not_hide_the_passes(
    monkeypatch, request_seconds, token_seconds, room, most_tokens
):
    jitter, clock, lengths = random.Random(0), SimpleNamespace(now=0), []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def generate(model, prompt, max_tokens, **_):
        lengths.append(tokens := min(max_tokens, room))
        clock.now += request_seconds * jitter.uniform(0.7, 1.3) + tokens * token_seconds
        return {"choices": [{"token_ids": [0] * tokens}]}

    for _ in range(50):
        found = await pace.measure(SimpleNamespace(generate=generate), "policy")
        assert found.token_seconds == pytest.approx(token_seconds, rel=0.2)
    assert max(lengths) == most_tokens
