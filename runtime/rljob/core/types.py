"""The vocabulary: what passes between the parts of a trainer. Training uses only its tokens.

A row of the dataset becomes a gradient in four moves:

1. An episode runner sends `Request`s to a `Sampler`, and gets a `Transition` for each turn.
2. An `Episode`'s turns are joined into `Sample`s, and it is scored. A row's episodes are a `Group`.
3. An `Algorithm` turns the group into `Datum`s. A step's groups are a `Batch`.
4. A `Learner` makes an `Update` from those, and exports `Weights`: see `learner.py`.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rljob.api.reasons import Reason
from rljob.core.inputs import Candidates, Images, ModelInput
from rljob.core.inputs import Tokens as Tokens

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
    candidates: Candidates | None = None
    """For each of `tokens`, if sampling for training left some of the vocabulary out."""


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
    images: Images = ()
    unexpanded: Tokens | None = None
    """These two are as in `ModelInput`."""
    top_p: float | None = None
    top_k: int | None = None

    @property
    def input(self) -> ModelInput:
        return ModelInput(self.prompt, self.images, self.unexpanded)


class Sampler(Protocol):
    """Generation for one group. Retries, replicas and adapter versions are hidden behind it."""

    async def generate(self, request: Request) -> list[Transition]: ...

    async def parse(
        self, turn: Transition, tools: list[dict[str, Any]] | None, stop: tuple[str, ...]
    ) -> dict[str, Any]:
        """The turn as a message, as vLLM's parsers read it. If they refuse, it raises SkipRow."""


@dataclass(frozen=True)
class Sample:
    """One sequence of an episode. All arrays but `routing` have the length of `tokens`."""

    tokens: Tokens
    trained: NDArray[np.bool_]
    """True where the policy sampled the token."""
    logprobs: Logprobs
    """The sampler's where `trained`, else 0."""
    routing: Routing | None = None
    """It may cover only a leading part of `tokens`. The rest has no record."""
    advantage: float = 0.0
    """For programs that use `rljob.rollouts`. Training takes its advantages from `Datum`."""
    images: Images = ()
    candidates: Candidates | None = None
    """For each trained token."""
    teacher_logprobs: Logprobs | None = None
    """NaN where the teacher gave none."""


@dataclass(frozen=True)
class Episode:
    """One rollout of a prompt, with all its turns, scored."""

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
    unreachable: bool = False
    """Whether that is because a grader, a judge or an environment's server was away."""
    details: dict[str, Any] = field(default_factory=dict)
    """What else its line among the saved rollouts says."""

    @property
    def length(self) -> int:
        """How many tokens the policy sampled."""
        return sum(int(np.count_nonzero(sample.trained)) for sample in self.samples)


@dataclass(frozen=True)
class Group:
    """All episodes of one row of the dataset."""

    row: int
    prompt: Any
    """Text or chat messages, for people."""
    episodes: list[Episode]
    agent_seconds: float = 0
    """How long an agent took to play them, with its waits for the model."""
    dataset: str | None = None
    """The row's dataset, in a mix."""
    answer: Any = None
    """The row's, for people."""


@dataclass(frozen=True)
class Datum:
    """One sequence to train on. All arrays but `routing` have an entry for each token."""

    tokens: Tokens
    weights: NDArray[np.float32 | np.bool_]
    """Each token's weight in the mean of the loss. A token of weight 0 is only context."""
    advantages: NDArray[np.float32]
    logprobs: Logprobs
    """The sampler's."""
    routing: Routing | None = None
    """It may cover only a leading part of `tokens`. The rest has no record."""
    images: Images = ()
    candidates: Candidates | None = None
    """For each trained token."""
    supervised: bool = False
    """Whether it is a demonstration, whose loss is cross-entropy. An update has only one kind."""

    @property
    def trained(self) -> NDArray[np.bool_]:
        return self.weights.astype(np.bool_, copy=False)


@dataclass(frozen=True)
class TrainingData:
    """What an algorithm makes of one group."""

    data: list[Datum]
    advantages: list[float | None]
    """Of each episode, for the run's records. None if it is left out, as it was not scored."""
    has_signal: bool
    """Whether there is anything to learn from it."""


class Algorithm(Protocol):
    """Decides what the learner is taught by each scored group."""

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a group must wait for the rest of its batch, and go through `finish`."""

    async def prepare(self, group: Group) -> TrainingData: ...

    def finish(self, groups: list["PreparedGroup"]) -> list["PreparedGroup"]: ...


@dataclass(frozen=True, order=True)
class Draw:
    """A row, as the ledger hands it out."""

    dataset: str | None = field(default=None, kw_only=True)
    """Its name in a mix. Draws sort by it first, so that every nth of a batch is a like mix."""
    index: int
    """The position in its dataset's endless sequence of shuffled epochs."""
    epoch: int
    row: int
    """The number within its dataset."""

    def __str__(self) -> str:
        return f"row {self.row}" + (f" of the dataset {self.dataset}" if self.dataset else "")


@dataclass(frozen=True)
class PreparedGroup:
    """A group that is ready to be trained on."""

    draw: Draw
    group: Group
    training: TrainingData


@dataclass
class Batch:
    """One step's groups, and the rows that were passed over to fill it."""

    step: int
    groups: list[PreparedGroup] = field(default_factory=list)
    skipped: list[tuple[Draw, Reason]] = field(default_factory=list)
    skips: Counter[Reason] = field(default_factory=Counter)
    discarded: int = 0
    """Groups that were sampled again: too old, or from a replica that proved wrong."""

    @property
    def episodes(self) -> list[Episode]:
        return [episode for prepared in self.groups for episode in prepared.group.episodes]

    def skip(self, draw: Draw, reason: Reason) -> None:
        self.skipped.append((draw, reason))
        self.skips[reason] += 1
