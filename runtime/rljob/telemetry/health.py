"""Speaks up about steps that ran but taught nothing."""

from typing import Any

from rljob.api.errors import JobError
from rljob.coordinator.context import Context
from rljob.coordinator.scheduler import Batch

STEPS_WITHOUT_SIGNAL = 5
STEPS_NOT_FINITE = 5


class Health:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._flat = self._not_finite = 0

    def observe(self, batch: Batch, line: dict[str, Any]) -> None:
        context = self._context
        self._flat = 0 if line["groupsWithSignal"] else self._flat + 1
        if self._flat >= min(STEPS_WITHOUT_SIGNAL, context.spec.training.steps):
            context.hold(
                "NoSignal",
                "lately all samples of each prompt have had the same reward, so nothing is learnt. "
                "The task may be solved or too hard, or the reward may be constant",
            )
        else:
            context.release("NoSignal")

        self._not_finite = self._not_finite + 1 if line["droppedUpdates"] else 0
        if self._not_finite:
            message = f"step {batch.step} had a loss or gradient that was not finite"
            context.warn("NotFinite", f"{message}, so its update was dropped")
            if self._not_finite == STEPS_NOT_FINITE:
                raise JobError(
                    "NotFinite",
                    f"{message}, like the {STEPS_NOT_FINITE - 1} before it. Check the size of "
                    "the rewards, and lower training.learningRate",
                )

        episodes = (episode for scored in batch.groups for episode in scored.group.episodes)
        if error := next((episode.error for episode in episodes if episode.error), None):
            context.warn("SamplesUnscored", f"samples whose reward fails are left out: {error}")
