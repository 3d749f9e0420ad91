"""Scores a group with one reward: the event loop's side. `worker.py` is the other."""

import asyncio
from functools import partial

from rljob.api.task import Reward
from rljob.core.concurrency import together
from rljob.core.errors import Reason, TransientError
from rljob.core.processes.pool import WorkerPool
from rljob.core.retry import retrying
from rljob.task.code.sites import Site, blaming_user_code
from rljob.task.data.rows import Row
from rljob.task.rewards.graders import Grader
from rljob.task.rewards.scores import Score, Transcript
from rljob.task.rewards.worker import RewardContext, RewardWorker

OUTAGE = 32
"""After this many samples in a row have failed alone, the reward itself is taken to be down."""


class RewardRunner:
    """One reward and its processes. A fault costs only the samples that caused it."""

    def __init__(self, reward: Reward, context: RewardContext) -> None:
        self.reward, self._context = reward, context
        limit = 2 if reward.url or reward.judge else reward.concurrency
        self._pool = WorkerPool[RewardWorker](limit, call_seconds=reward.timeout_seconds)
        self._grader: Grader | None = None
        self._failures, self._serial = 0, False
        self._call_or_retry = retrying(tries=2)(self._call)  # its process may have died while idle

    async def start(self, sites: list[Site]) -> None:
        """Start a process at each site that is to have any. The first is this computer."""
        reward = self.reward
        self._grader = Grader(reward) if reward.url or reward.judge else None
        with blaming_user_code(Reason.INVALID_REWARD, f"reward {reward.name}: loading it"):
            await self._pool.start(
                [
                    partial(site.start, RewardWorker, reward, self._context, site.workspace)
                    for site in (sites if reward.spread else sites[:1])
                ]
            )
            self._serial = await self._pool.call_or_retry(RewardWorker.is_serial)

    async def check(self, columns: tuple[str, ...]) -> None:
        await self._pool.call_or_retry(RewardWorker.check, columns)

    async def close(self) -> None:
        await self._pool.close()
        if self._grader:
            await self._grader.close()

    async def score(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        if self._serial and len(transcripts) > 1:
            return await self._one_by_one(row, transcripts)  # so that each has the whole timeout
        try:
            return await (self._call_or_retry if self._serial else self._call)(row, transcripts)
        except TransientError as failure:
            if len(transcripts) == 1:
                return [Score(error=failure.message)]
        # One sample may have spoilt the call for all.
        return await self._one_by_one(row, transcripts)

    async def _one_by_one(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        # In an outage, where each try may cost a whole timeout, one is enough to see it go on.
        first: list[Score] = []
        if self._failures >= OUTAGE:
            first = await self.score(row, transcripts[:1])
            if first[0].error:
                return first * len(transcripts)
        alone = await asyncio.gather(*(self.score(row, [one]) for one in transcripts[len(first) :]))
        return first + [score for (score,) in alone]

    async def _call(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        try:
            if self._grader:
                bodies = await self._pool.call(RewardWorker.request_bodies, row, transcripts)
                return await together(map(self._grader.score, bodies))
            scores = await self._pool.call(RewardWorker.score, row, transcripts)
        except TransientError:
            if len(transcripts) == 1:
                self._failures += 1
            raise
        self._failures = 0
        return scores
