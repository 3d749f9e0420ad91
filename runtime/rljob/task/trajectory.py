"""Turns an episode's turns into samples, by exact token prefix."""

import numpy as np

from rljob.core.types import Routing, Sample, Tokens, Transition

NO_LOGPROB = -9999.0
"""What vLLM sends for minus infinity, NaN and a missing value."""


class BrokenTurn(Exception):
    """What came back for a turn does not fit together."""


class Trajectory:
    """An episode's turns so far, merged for as long as each prompt extends all before it."""

    def __init__(self) -> None:
        self._runs: list[list[Transition]] = []
        self._routing: list[list[Routing]] = []
        self.tokens: Tokens = np.zeros(0, np.int32)
        """The last turn's prompt and completion."""

    def routing_from(self, prompt: Tokens) -> int:
        """How many of this prompt's tokens have their routing already."""
        return sum(map(len, self._routing[-1])) if self._extends(prompt) else 0

    def add(self, turn: Transition) -> None:
        """Add a turn, which must answer a request that had `routing_from(turn.prompt)`."""
        if len(turn.logprobs) not in (0, len(turn.tokens)):
            raise BrokenTurn(f"{len(turn.tokens)} tokens came with {len(turn.logprobs)} logprobs")
        rows = len(turn.prompt) + len(turn.tokens) - 1 - self.routing_from(turn.prompt)
        routing = turn.routing if len(turn.tokens) else None
        if routing is not None and len(routing) != rows:
            raise BrokenTurn(f"{len(routing)} rows of routing came for {rows} tokens")
        if not self._extends(turn.prompt):
            self._runs.append([])
            self._routing.append([])
        self._runs[-1].append(turn)
        if routing is not None:
            self._routing[-1].append(routing)
        self.tokens = np.concatenate([turn.prompt, turn.tokens])

    def samples(self) -> list[Sample]:
        merged = map(_merge, self._runs, self._routing)
        return [sample for sample in merged if sample is not None]

    def _extends(self, prompt: Tokens) -> bool:
        return bool(self._runs) and np.array_equal(prompt[: len(self.tokens)], self.tokens)


def _merge(turns: list[Transition], routing: list[Routing]) -> Sample | None:
    """Join turns into a sample, if any token has a logprob. The others are only context."""
    tokens = np.concatenate([turns[-1].prompt, turns[-1].tokens])
    logprobs = np.full(len(tokens), np.nan, np.float32)
    for turn in turns:
        logprobs[len(turn.prompt) : len(turn.prompt) + len(turn.logprobs)] = turn.logprobs
    trained = (logprobs > NO_LOGPROB) & (logprobs < np.inf)
    if not np.count_nonzero(trained):
        return None
    logprobs[~trained] = 0
    if len(routing) > 1:
        return Sample(tokens, trained, logprobs, np.concatenate(routing))
    return Sample(tokens, trained, logprobs, routing[0] if routing else None)
