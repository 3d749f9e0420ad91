"""Tells a prompt that breaks the rewards from rewards that are down for all prompts."""

import asyncio
import itertools
import time
from collections import Counter
from typing import Literal

from rljob.api.errors import JobError
from rljob.coordinator.context import Context
from rljob.core.types import Group, Sampler, SkipRow
from rljob.task.task import Task

OUTAGE = "RewardsFailing"
TRIES_BEFORE_BLAMING_CODE = 8
Outcome = Literal["scored", "failed", "inapplicable"]


class Grading:
    """When a group cannot be scored, another prompt is tried as a witness.

    If that scores, the fault is the first prompt's own, and it is skipped. If not, all
    failed groups wait for the rewards to come back, and no prompt is used up meanwhile.
    """

    def __init__(
        self, context: Context, task: Task, tally: Counter[Outcome], *, proven: bool
    ) -> None:
        """`proven` says that these rewards have worked before, in an earlier attempt."""
        self._context, self._task, self._proven = context, task, proven
        self._tally = tally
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
                raise SkipRow("Unscored", "fewer than two of its samples got any reward")
            await self._wait_until_up(row, sampler, failed_at=time.monotonic())
            own_faults += self._down_at < started
            if own_faults == 2:
                raise SkipRow("RewardFailed", error)

    async def _play(self, row: int, sampler: Sampler) -> Group:
        group = await self._task.rollout(row, sampler)
        for episode in group.episodes:
            unscored: Outcome = "failed" if episode.error else "inapplicable"
            self._tally[unscored if episode.reward is None else "scored"] += 1
        return group

    def _scored(self, group: Group) -> bool:
        if sum(episode.reward is not None for episode in group.episodes) < 2:
            return False
        self._good_row, self._proven = group.row, True
        return True

    async def _wait_until_up(self, row: int, sampler: Sampler, failed_at: float) -> None:
        async with self._witnessing:
            for tries in itertools.count():
                if self._up_at > failed_at:
                    self._context.release(OUTAGE)
                    return
                await asyncio.sleep(min(0.1 * tries**2, 8))
                other = (row + 1 + tries) % self._task.rows
                witness = other if tries or self._good_row is None else self._good_row
                if error := await self._try(witness, sampler):
                    self._give_up_or_hold(error, tries)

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
        remote = any(reward.url or reward.judge for reward in self._context.spec.rewards)
        if tries >= TRIES_BEFORE_BLAMING_CODE and not (self._proven or remote):
            raise JobError("InvalidReward", f"no prompt could be scored: {error}")
        if tries:
            self._context.hold(OUTAGE, f"training waits until rewards work again: {error}")


def _error(group: Group) -> str | None:
    return next((episode.error for episode in group.episodes if episode.error), None)
