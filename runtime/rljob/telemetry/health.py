"""Warns of steps that ran but taught nothing."""

from typing import Any

from rljob.core.errors import JobError, Reason
from rljob.core.notices import Notices
from rljob.core.types import Batch

STEPS_WITHOUT_SIGNAL = 5
STEPS_NOT_FINITE = 5


class Health:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._flat = self._not_finite = 0

    def observe(self, batch: Batch, line: dict[str, Any], steps: int) -> None:
        """Judge a step by its metrics. `steps` is how many the run is to have."""
        notices = self._notices
        self._flat = 0 if line["groupsWithSignal"] else self._flat + 1
        if self._flat >= min(STEPS_WITHOUT_SIGNAL, steps):
            notices.hold(
                Reason.NO_SIGNAL,
                "lately all samples of each prompt have had the same reward, so nothing is learnt. "
                "The task may be solved or too hard, or the reward may be constant",
            )
        else:
            notices.release(Reason.NO_SIGNAL)

        self._not_finite = self._not_finite + 1 if line["droppedUpdates"] else 0
        if self._not_finite:
            message = f"step {batch.step} had a loss or gradient that was not finite"
            notices.warn(Reason.NOT_FINITE, f"{message}, so its update was dropped")
            if self._not_finite == STEPS_NOT_FINITE:
                raise JobError(
                    Reason.NOT_FINITE,
                    f"{message}, like the {STEPS_NOT_FINITE - 1} before it. Check the size of "
                    "the rewards, and lower training.learningRate",
                )

        if error := next((episode.error for episode in batch.episodes if episode.error), None):
            notices.warn(
                Reason.SAMPLES_UNSCORED, f"samples whose reward fails are left out: {error}"
            )
