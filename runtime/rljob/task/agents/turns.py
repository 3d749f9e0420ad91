"""An episode's turns as a tree of tokens, in which each sampled token is trained once.

A turn that continues another extends its branch. Any other begins a branch, with what it shares as
mere context. Each branch is a sample.
"""

from dataclasses import dataclass, field

from rljob.core.inputs import ModelInput
from rljob.core.types import Logprobs, Routing, Sample, Tokens
from rljob.task.data.rows import Messages
from rljob.task.text.messages import Message
from rljob.task.trajectory import Run


@dataclass(eq=False)
class Turn:
    parent: "Turn | None"
    context: ModelInput
    """What lies between the parent's tokens and its own."""
    tokens: Tokens
    logprobs: Logprobs
    routing: Routing | None
    """The rows that follow its ancestors'."""
    version: int
    cut_off: bool
    heard: Messages
    """The messages that `context` stands for."""
    said: Message
    branch: int = -1
    children: list["Turn"] = field(default_factory=list)

    def path(self) -> list["Turn"]:
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


def tokens_of(path: list[Turn], *more: ModelInput) -> ModelInput:
    parts = (part for turn in path for part in (turn.context, ModelInput(turn.tokens)))
    return ModelInput.join([*parts, *more])


def routing_of(path: list[Turn]) -> list[Routing]:
    return [turn.routing for turn in path if turn.routing is not None]


class TurnTree:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        """In the order in which the agent got them."""
        self._leaves: list[Turn] = []

    def add(self, turn: Turn) -> None:
        if turn.parent and not turn.parent.children:
            turn.branch = turn.parent.branch
            self._leaves[turn.branch] = turn
        else:
            turn.branch = len(self._leaves)
            self._leaves.append(turn)
        if turn.parent:
            turn.parent.children.append(turn)
        self.turns.append(turn)

    def samples(self) -> list[Sample]:
        return [sample for leaf in self._leaves if (sample := _branch(leaf).sample())]

    def exchange(self) -> Messages:
        """All that followed the first prompt. A message of a later branch has that one's number."""
        messages: Messages = []
        for turn in self.turns:
            new = [*turn.heard, turn.said] if messages else [turn.said]
            messages += [one | {"branch": turn.branch} for one in new] if turn.branch else new
        return messages


def _branch(leaf: Turn) -> Run:
    path, logprobs, at = leaf.path(), [], 0
    for turn in path:
        at += len(turn.context)
        if turn.branch == leaf.branch:
            logprobs.append((at, turn.logprobs))
        at += len(turn.tokens)
    return Run(tokens_of(path), logprobs, routing_of(path))
