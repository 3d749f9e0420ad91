"""What the coordinator knows of one replica."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from rljob.api.wire import Desired, ReplicaState


@dataclass(eq=False)
class Replica:
    """One vLLM and its sidecar, as the coordinator knows them."""

    state: ReplicaState
    heard: float = 0
    desired: Desired | None = None
    groups: Counter[object] = field(default_factory=Counter)
    """The training groups that have requests here, and how many each."""
    held_out: Counter[object] = field(default_factory=Counter)
    """The same for evaluation, which limits itself."""
    cut: asyncio.Event = field(default_factory=asyncio.Event)
    """Set, and replaced, when the requests running here are to be given up."""
    times_wrong: int = 0
    failures: int = 0
    resting: bool = False
    trouble: str = ""

    @property
    def ready(self) -> bool:
        return self.state.state == "Ready"

    def load(self, training: bool) -> Counter[object]:
        return self.groups if training else self.held_out

    def give_up_requests(self) -> None:
        self.cut.set()
        self.cut = asyncio.Event()
