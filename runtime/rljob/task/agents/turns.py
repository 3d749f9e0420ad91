"""An episode's turns as a tree of tokens, in which each sampled token is trained once.

A turn that continues another extends its branch. Any other begins a branch, with what it shares as
mere context. Each branch is a sample.
"""

from dataclasses import dataclass
from itertools import takewhile

from rljob.core.inputs import Candidates, ModelInput
from rljob.core.types import Logprobs, Routing, Sample, Tokens, Transition
from rljob.task.data.rows import Messages
from rljob.task.text.messages import Message
from rljob.task.trajectory import Chain


@dataclass(frozen=True)
class Start:
    """What a turn answers: an earlier turn, if it continues one, and what was added since."""

    parent: "Turn | None"
    context: ModelInput
    heard: Messages
    """The messages that `context` stands for."""

    @property
    def length(self) -> int:
        return (self.parent.length if self.parent else 0) + len(self.context)

    @property
    def routed(self) -> int:
        """How many of the prompt's tokens have their routing already."""
        return self.parent.routed if self.parent else 0

    def prompt(self) -> ModelInput:
        return _joined(self.parent.path() if self.parent else [], self.context)

    def turn(self, sampled: Transition, said: Message) -> "Turn":
        first = takewhile(lambda message: message["role"] != "assistant", self.heard)
        return Turn(
            start=self,
            output=ModelInput(sampled.tokens),
            logprobs=sampled.logprobs,
            candidates=sampled.candidates,
            routing=sampled.routing,
            version=sampled.version,
            cut_off=sampled.finish == "length",
            said=said,
            length=self.length + len(sampled.tokens),
            routed=self.routed + (0 if sampled.routing is None else len(sampled.routing)),
            opening=self.parent.opening if self.parent else [*first] or self.heard,
        )


@dataclass(eq=False)
class Turn:
    start: Start
    output: ModelInput
    logprobs: Logprobs
    candidates: Candidates | None
    routing: Routing | None
    """The rows that follow its ancestors'."""
    version: int
    cut_off: bool
    said: Message
    length: int
    routed: int
    """These two count from the beginning of its prompt."""
    opening: Messages
    """Its conversation's messages before the assistant's first."""
    branch: int = -1
    continued: bool = False

    @property
    def tokens(self) -> Tokens:
        return self.output.tokens

    def path(self) -> list["Turn"]:
        path = [self]
        while parent := path[-1].start.parent:
            path.append(parent)
        return path[::-1]


def _joined(path: list[Turn], *more: ModelInput) -> ModelInput:
    parts = [part for turn in path for part in (turn.start.context, turn.output)]
    return ModelInput.join([*parts, *more])


class TurnTree:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        """In the order in which the agent got them."""
        self._leaves: list[Turn] = []

    def add(self, turn: Turn) -> None:
        if (parent := turn.start.parent) and not parent.continued:
            turn.branch, parent.continued = parent.branch, True
            self._leaves[turn.branch] = turn
        else:
            turn.branch = len(self._leaves)
            self._leaves.append(turn)
        self.turns.append(turn)

    def samples(self) -> list[Sample]:
        return [sample for leaf in self._leaves if (sample := _branch(leaf).sample())]

    def exchange(self) -> Messages:
        """All that followed the first prompt. A message of a later branch has that one's number."""
        messages: Messages = []
        for turn in self.turns:
            new = [*turn.start.heard, turn.said] if messages else [turn.said]
            messages += [one | {"branch": turn.branch} for one in new] if turn.branch else new
        return messages


def _branch(leaf: Turn) -> Chain:
    path = leaf.path()
    own = [turn for turn in path if turn.branch == leaf.branch]
    logprobs = [(turn.start.length, turn.logprobs) for turn in own]
    routing = [turn.routing for turn in path if turn.routing is not None]
    return Chain(_joined(path), logprobs, routing, [turn.candidates for turn in own])
