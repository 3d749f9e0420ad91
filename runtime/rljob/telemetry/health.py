"""Warns of steps that taught nothing or the wrong thing, or ran the slow way."""

from typing import Any

from rljob.api.status import LearnerStatus
from rljob.core.errors import JobError, Reason
from rljob.core.notices import Notices
from rljob.core.types import Batch
from rljob.telemetry.learning.watch import LearningWatch

STEPS_WITHOUT_SIGNAL = 5
STEPS_NOT_FINITE = 5
EQUAL_REWARDS = (
    "all samples of each prompt have had the same reward, so nothing is learnt. "
    "The task may be solved or too hard, or the reward may be constant"
)
ALL_TRUNCATED = (
    "training.maskTruncated has left out every sample that could teach something, as each ran out "
    "of tokens, so nothing is learnt. Raise rollout.maxTokens or model.maxLength, or turn it off"
)
NO_TOKENS = "the samples have had no generated tokens to train on, so nothing is learnt"
NO_GRADIENT = (
    "the gradient has been zero although the rewards differ, so nothing is learnt. If "
    "clippedFraction is near 1, widen training.loss.clipLow and clipHigh, or lower "
    "sync.maxStaleness"
)


class Health:
    def __init__(self, notices: Notices, learning: LearningWatch) -> None:
        self._notices, self._learning = notices, learning
        self._seen = self._idle = self._not_finite = 0

    def observe_learner(self, learner: LearnerStatus | None) -> None:
        if learner and learner.slow_because:
            self._notices.warn(Reason.SLOW_LEARNER, f"training is slow, as {learner.slow_because}")

    def observe(self, batch: Batch, line: dict[str, Any], steps: int) -> None:
        """Judge a step by its metrics, and note any learning warning among them.

        `steps` is how many the run is to have.
        """
        notices = self._notices
        if warnings := self._learning.observe(line):
            line["warnings"] = [warning.to_dict() for warning in warnings]
        cause = _why_idle(batch, line)
        self._seen += 1
        self._idle = self._idle + 1 if cause else 0
        # A run too short for that count is judged at its end. One batch may be all equal by chance.
        all_idle = batch.step >= steps and self._idle == self._seen
        by_chance = self._idle == 1 and cause == EQUAL_REWARDS
        if self._idle >= STEPS_WITHOUT_SIGNAL or (all_idle and not by_chance):
            notices.hold(Reason.NO_SIGNAL, f"lately {cause}")
        else:
            notices.release(Reason.NO_SIGNAL)

        remedy = "Check the size of the rewards, and lower training.learningRate"
        self._count_dropped(f"step {batch.step}", remedy, dropped=line["droppedUpdates"])

        if error := next((episode.error for episode in batch.episodes if episode.error), None):
            notices.warn(
                Reason.SAMPLES_UNSCORED, f"samples whose reward fails are left out: {error}"
            )

    def observe_supervised(self, step: int, *, applied: bool) -> None:
        remedy = "Lower warmStart.learningRate"
        self._count_dropped(f"supervised step {step}", remedy, dropped=not applied)

    def _count_dropped(self, step: str, remedy: str, *, dropped: bool) -> None:
        self._not_finite = self._not_finite + 1 if dropped else 0
        if self._not_finite:
            message = f"{step} had a loss or gradient that was not finite"
            self._notices.warn(Reason.NOT_FINITE, f"{message}, so its update was dropped")
            if self._not_finite == STEPS_NOT_FINITE:
                message += f", like the {STEPS_NOT_FINITE - 1} before it. {remedy}"
                raise JobError(Reason.NOT_FINITE, message)


def _why_idle(batch: Batch, line: dict[str, Any]) -> str | None:
    """Why the rewards taught nothing in this step, or None if they did."""
    if line["groupsWithSignal"]:
        return NO_GRADIENT if line.get("gradNorm") == 0 else None
    left_out = [
        episode
        for one in batch.groups
        for episode, advantage in zip(one.group.episodes, one.training.advantages, strict=True)
        if advantage
    ]
    if not any(one.training.data for one in batch.groups):
        left_out = batch.episodes
    if not left_out:
        return EQUAL_REWARDS
    return ALL_TRUNCATED if any(episode.truncated for episode in left_out) else NO_TOKENS
