"""Tells a prompt that breaks the rewards from rewards that are down for all prompts."""

import asyncio
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rljob.core.errors import JobError, Reason, SkipRow, TransientError
from rljob.core.notices import Notices
from rljob.core.retry import retrying
from rljob.core.types import Group, Sampler
from rljob.task.task import Task
from rljob.task.teacher.client import TeacherClient

TRIES_BEFORE_BLAMING_CODE = 8
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 8.0
OUTCOMES = ("scored", "failed", "inapplicable")
"""What can become of a sample."""


@dataclass
class RewardsState:
    """What is known of the rewards of one dataset. In a mix, each may have its own."""

    trusted: bool
    good_row: int | None = None
    up_at: float = 0
    down_at: float = 0
    witnessing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Grading:
    """Rolls rows out, and tries another prompt as a witness when a group cannot be scored.

    If the witness scores, the fault is the first prompt's own, and it is skipped. If not, all
    failed groups wait for the rewards to come back, and no prompt is used up meanwhile.
    """

    def __init__(
        self,
        task: Task,
        notices: Notices,
        tally: dict[str, int],
        *,
        trusted: bool,
        teacher: TeacherClient | None = None,
    ) -> None:
        """`tally` counts samples by outcome. `trusted` rewards are waited for, however long."""
        self._task, self._notices, self._tally, self._teacher = task, notices, tally, teacher
        self._states: dict[range, RewardsState] = defaultdict(lambda: RewardsState(trusted))

    async def rollout(self, row: int, sampler: Sampler) -> Group:
        own_faults, state = 0, self._state(row)
        while True:
            started = time.monotonic()
            group = await self._play(row, sampler)
            if self._scored(row, group):
                return await self._teacher.score(group) if self._teacher else group
            if not (error := _error(group)):
                raise SkipRow(Reason.UNSCORED, "fewer than two of its samples got any reward")
            await self._wait_until_up(row, sampler, failed_at=time.monotonic())
            own_faults += state.down_at < started
            if own_faults == 2:
                raise SkipRow(Reason.REWARD_FAILED, error)

    def _state(self, row: int) -> RewardsState:
        return self._states[self._task.rows_like(row)]

    async def _play(self, row: int, sampler: Sampler) -> Group:
        group = await self._task.rollout(row, sampler)
        for episode in group.episodes:
            unscored = "failed" if episode.error else "inapplicable"
            self._tally[unscored if episode.reward is None else "scored"] += 1
        return group

    def _scored(self, row: int, group: Group) -> bool:
        """Whether enough of it can be trained on. With a teacher, that takes no reward."""
        usable = [not e.error if self._teacher else e.reward is not None for e in group.episodes]
        if sum(usable) < min(2, len(usable)):
            return False
        state = self._state(row)
        state.good_row, state.trusted = row, True
        return True

    async def _wait_until_up(self, row: int, sampler: Sampler, failed_at: float) -> None:
        """Return once some prompt has been scored that began after the time `failed_at`."""
        counter, state, rows = itertools.count(), self._state(row), self._task.rows_like(row)

        @retrying(pause=FIRST_PAUSE, longest=LONGEST_PAUSE)
        async def witness() -> None:
            tries = next(counter)
            other = rows[(rows.index(row) + 1 + tries) % len(rows)]
            chosen = other if tries or state.good_row is None else state.good_row
            if error := await self._try(chosen, sampler):
                self._give_up_or_hold(error, tries, trusted=state.trusted)
            if state.up_at <= failed_at:
                raise TransientError(Reason.REWARDS_FAILING, error or "the witness was skipped")

        async with state.witnessing:
            if state.up_at <= failed_at:
                await witness()
            self._notices.release(Reason.REWARDS_FAILING)

    async def _try(self, row: int, sampler: Sampler) -> str | None:
        started = time.monotonic()
        try:
            group = await self._play(row, sampler)
        except SkipRow:
            return None
        if self._scored(row, group) or not (error := _error(group)):
            self._state(row).up_at = started
            return None
        self._state(row).down_at = time.monotonic()
        return error

    def _give_up_or_hold(self, error: str, tries: int, *, trusted: bool) -> None:
        if tries >= TRIES_BEFORE_BLAMING_CODE and not trusted:
            raise JobError(Reason.INVALID_REWARD, f"no prompt could be scored: {error}")
        if tries:
            self._notices.hold(
                Reason.REWARDS_FAILING, f"training waits until rewards work again: {error}"
            )


def _error(group: Group) -> str | None:
    return next((episode.error for episode in group.episodes if episode.error), None)
