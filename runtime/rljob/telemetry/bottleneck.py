"""Names the part of a run that the others wait for.

Being busy proves nothing: above staleness 0 the learner and the engines work at once, and a
learner that is busy for 7 seconds in 10 gains nothing from a faster GPU. So only waiting counts.
"""

from collections import deque
from dataclasses import dataclass

from rljob.api.status import Bottleneck

WINDOW = 10
NEGLIGIBLE = 0.1
"""A learner that waits for no more than this share of the time sets the pace itself."""
MARGIN = 1.25
"""Another part takes over only with this many times the waiting of the one last named."""


@dataclass
class Waits:
    """The seconds of one step in which one side stood still. They never overlap."""

    inference: float = 0
    rewards: float = 0
    agents: float = 0
    """The learner waited for samples: shared out as the batch's last group spent its own time."""
    storage: float = 0
    """The learner waited for earlier steps to be written."""
    trainer: float = 0
    """All groups that the staleness bound allows were scored, and waited for the learner."""

    def columns(self) -> dict[str, float]:
        return {
            "waitSeconds": self.inference + self.rewards + self.agents,
            "inferenceWaitSeconds": self.inference,
            "rewardWaitSeconds": self.rewards,
            "agentWaitSeconds": self.agents,
            "storageWaitSeconds": self.storage,
            "trainerWaitSeconds": self.trainer,
        }


class BottleneckDetector:
    """Names the part that the last few steps waited for most, without flapping."""

    def __init__(self, *, sandboxes: bool = False) -> None:
        self._agents: Bottleneck = "Sandboxes" if sandboxes else "Agents"
        self._steps: deque[tuple[Waits, float]] = deque()
        self._seen = 0
        self._named: Bottleneck | None = None

    def after(self, waits: Waits, seconds: float, max_staleness: int) -> Bottleneck:
        """Take in one more step, which lasted `seconds`."""
        cycle = max_staleness + 1  # batches that start together may end together: one wait for all
        self._steps.append((waits, seconds))
        self._seen += 1
        if self._seen == cycle + 1:
            self._steps.popleft()  # the first step filled the pipeline and warmed everything up
        while len(self._steps) > max(WINDOW, 2 * cycle):
            self._steps.popleft()
        recent, elapsed = zip(*self._steps, strict=True)
        waited: dict[Bottleneck, float] = {
            "Inference": sum(one.inference for one in recent),
            "Rewards": sum(one.rewards for one in recent),
            self._agents: sum(one.agents for one in recent),
            "Storage": sum(one.storage for one in recent),
            "Trainer": max(sum(one.trainer for one in recent), NEGLIGIBLE * sum(elapsed)),
        }
        if self._named:
            waited[self._named] *= MARGIN
        self._named = max(waited, key=waited.__getitem__)
        return self._named
