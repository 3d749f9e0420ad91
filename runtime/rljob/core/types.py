"""What passes between generation, the task and the learner: tokens, never text."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Logprobs = NDArray[np.float32]
Routing = NDArray[np.unsignedinteger[Any]]
"""Expert ids, [rows, all decoder layers, top k]. Row i belongs to token i; dense layers hold 0."""


@dataclass(frozen=True)
class Transition:
    """One turn of the policy: a prompt and what was sampled after it."""

    prompt: Tokens
    tokens: Tokens
    logprobs: Logprobs
    """The sampler's, one for each of `tokens`."""
    version: int
    """The oldest adapter that sampled any of `tokens`."""
    finish: Literal["stop", "length"]
    routing: Routing | None = None
    """Rows from `Request.routing_from` up to, but without, the last sampled token."""


@dataclass(frozen=True)
class Request:
    """Asks the policy for `n` completions of one prompt."""

    prompt: Tokens
    n: int
    max_tokens: int
    temperature: float
    stop: tuple[str, ...] = ()
    stream: tuple[int, ...] = ()
    """Tells the requests of one group apart, such as (episode, turn), to seed each differently."""
    routing_from: int = 0
    """The caller already has the routing of this many prompt tokens."""


class Sampler(Protocol):
    """Generation for one group. Retries, replicas and adapter versions are hidden behind it."""

    async def generate(self, request: Request) -> list[Transition]: ...


@dataclass(frozen=True)
class Sample:
    """One sequence to train on. All arrays but `routing` have the length of `tokens`."""

    tokens: Tokens
    trained: NDArray[np.bool_]
    """True where the policy sampled the token."""
    logprobs: Logprobs
    """The sampler's where `trained`, else 0."""
    routing: Routing | None = None
    """It may cover only a leading part of `tokens`. The rest has no record."""
    advantage: float = 0.0


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt, scored."""

    samples: list[Sample]
    version: int
    """The oldest adapter that took part."""
    truncated: bool
    completion: Any
    """Text or chat messages, for people."""
    reward: float | None
    """None if it could not be scored."""
    rewards: dict[str, float] = field(default_factory=dict)
    """The parts of `reward`, before weighting, and any further metrics, by name."""
    error: str | None = None
    """Why a reward failed, if one did."""


@dataclass(frozen=True)
class Group:
    """All attempts at one row of the dataset."""

    row: int
    prompt: Any
    """Text or chat messages, for people."""
    episodes: list[Episode]


class SkipRow(Exception):
    """This row cannot be trained on. `reason` is one CamelCase word, under which it is counted."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message
