"""Turns an episode's turns into samples, by exact token prefix."""

from dataclasses import dataclass, field

import numpy as np

from rljob.core.inputs import Candidates, ModelInput
from rljob.core.types import Logprobs, Routing, Sample, Transition

NO_LOGPROB = -9999.0
"""What vLLM sends for minus infinity, NaN and a missing value."""


class BrokenTurn(Exception):
    """What came back for a turn does not fit together."""


@dataclass
class Chain:
    """Turns of which each prompt extends all before it, so that one copy of the tokens serves."""

    whole: ModelInput
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    """Each turn's, after the position at which they start."""
    routing: list[Routing] = field(default_factory=list)
    candidates: list[Candidates | None] = field(default_factory=list)
    """Of the same turns as `logprobs`."""

    def sample(self) -> Sample | None:
        """The turns as one sample, if any token has a logprob. The others are only context."""
        logprobs = np.full(len(self.whole), np.nan, np.float32)
        for start, values in self.logprobs:
            logprobs[start : start + len(values)] = values
        trained = (logprobs > NO_LOGPROB) & (logprobs < np.inf)
        if not np.count_nonzero(trained):
            return None
        logprobs[~trained] = 0
        routing = (
            np.concatenate(self.routing) if self.routing[1:] else next(iter(self.routing), None)
        )
        images, candidates = self.whole.images, Candidates.join(self.candidates)
        return Sample(
            self.whole.tokens, trained, logprobs, routing, images=images, candidates=candidates
        )


class Trajectory:
    """An episode's turns so far, merged for as long as each prompt extends all before it."""

    def __init__(self) -> None:
        self._chains: list[Chain] = []
        self.whole = ModelInput(np.zeros(0, np.int32))
        """The last turn's prompt and completion."""

    def routing_from(self, prompt: ModelInput) -> int:
        """How many of this prompt's tokens have their routing already."""
        return sum(map(len, self._chains[-1].routing)) if self._extends(prompt) else 0

    def add(self, turn: Transition, prompt: ModelInput | None = None) -> None:
        """Add a turn, which must answer a request that had `routing_from(prompt)`.

        `prompt` is the turn's own with its pictures, and needed only if it has any.
        """
        prompt = prompt or ModelInput(turn.prompt)
        if len(turn.logprobs) not in (0, len(turn.tokens)):
            raise BrokenTurn(f"{len(turn.tokens)} tokens came with {len(turn.logprobs)} logprobs")
        rows = len(turn.prompt) + len(turn.tokens) - 1 - self.routing_from(prompt)
        routing = turn.routing if len(turn.tokens) else None
        if routing is not None and len(routing) != rows:
            raise BrokenTurn(f"{len(routing)} rows of routing came for {rows} tokens")
        whole = prompt + ModelInput(turn.tokens)
        if not self._extends(prompt):
            self._chains.append(Chain(whole))
        chain = self._chains[-1]
        self.whole = chain.whole = whole
        chain.logprobs.append((len(turn.prompt), turn.logprobs))
        chain.candidates.append(turn.candidates)
        if routing is not None:
            chain.routing.append(routing)

    def samples(self) -> list[Sample]:
        return [sample for chain in self._chains if (sample := chain.sample()) is not None]

    def _extends(self, prompt: ModelInput) -> bool:
        return bool(self._chains) and prompt.extends(self.whole)
