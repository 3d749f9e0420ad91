"""Tells a prompt that breaks the rewards from rewards that are down for all prompts."""

import asyncio
import itertools
import time

from rljob.core.errors import JobError, Reason, SkipRow, TransientError
from rljob.core.notices import Notices
from rljob.core.retry import retrying
from rljob.core.types import Group, Sampler
from rljob.task.task import Task

TRIES_BEFORE_BLAMING_CODE = 8
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 8.0
OUTCOMES = ("scored", "failed", "inapplicable")
"""What can become of a sample."""


class Grading:
    """Rolls rows out, and tries another prompt as a witness when a group cannot be scored.

    If the witness scores, the fault is the first prompt's own, and it is skipped. If not, all
    failed groups wait for the rewards to come back, and no prompt is used up meanwhile.
    """

    def __init__(
        self, task: Task, notices: Notices, tally: dict[str, int], *, trusted: bool
    ) -> None:
        """`tally` counts samples by outcome. `trusted` rewards are waited for, however long."""
        self._task, self._notices, self._tally, self._trusted = task, notices, tally, trusted
        self._good_row: int | None = None
        self._witnessing = asyncio.Lock()
        self._up_at = self._down_at = 0.0

    async def rollout(self, row: int, sampler: Sampler) -> Group:
        own_faults = 0
        while True:
            started = time.monotonic()
            group = await self._play(row, sampler)
            if self._scored(group):
                return group
            if not (error := _error(group)):
                raise SkipRow(Reason.UNSCORED, "fewer than two of its samples got any reward")
            await self._wait_until_up(row, sampler, failed_at=time.monotonic())
            own_faults += self._down_at < started
            if own_faults == 2:
                raise SkipRow(Reason.REWARD_FAILED, error)

    async def _play(self, row: int, sampler: Sampler) -> Group:
        group = await self._task.rollout(row, sampler)
        for episode in group.episodes:
            unscored = "failed" if episode.error else "inapplicable"
            self._tally[unscored if episode.reward is None else "scored"] += 1
        return group

    def _scored(self, group: Group) -> bool:
        if sum(episode.reward is not None for episode in group.episodes) < 2:
            return False
        self._good_row, self._trusted = group.row, True
        return True

    async def _wait_until_up(self, row: int, sampler: Sampler, failed_at: float) -> None:
        """Return once some prompt has been scored that began after the time `failed_at`."""
        counter = itertools.count()

        @retrying(pause=FIRST_PAUSE, longest=LONGEST_PAUSE)
        async def witness() -> None:
            tries = next(counter)
            other = (row + 1 + tries) % self._task.rows
            chosen = other if tries or self._good_row is None else self._good_row
            if error := await self._try(chosen, sampler):
                self._give_up_or_hold(error, tries)
            if self._up_at <= failed_at:
                raise TransientError(Reason.REWARDS_FAILING, error or "the witness was skipped")

        async with self._witnessing:
            if self._up_at <= failed_at:
                await witness()
            self._notices.release(Reason.REWARDS_FAILING)

    async def _try(self, row: int, sampler: Sampler) -> str | None:
        started = time.monotonic()
        try:
            group = await self._play(row, sampler)
        except SkipRow:
            return None
        if self._scored(group) or not (error := _error(group)):
            self._up_at = started
            return None
        self._down_at = time.monotonic()
        return error

    def _give_up_or_hold(self, error: str, tries: int) -> None:
        if tries >= TRIES_BEFORE_BLAMING_CODE and not self._trusted:
            raise JobError(Reason.INVALID_REWARD, f"no prompt could be scored: {error}")
        if tries:
            self._notices.hold(
                Reason.REWARDS_FAILING, f"training waits until rewards work again: {error}"
            )


def _error(group: Group) -> str | None:
    return next((episode.error for episode in group.episodes if episode.error), None)
