"""Scores a group with every reward, so that a fault costs only the samples that caused it."""

import asyncio
import math
from collections.abc import Mapping
from functools import partial

from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.api.task import Reward
from rljob.core.pool import WorkerPool
from rljob.core.rpc import ProcessLost, Remote
from rljob.task.code.sites import Site, blaming_user_code
from rljob.task.data.rows import Row
from rljob.task.rewards.graders import Grader
from rljob.task.rewards.scores import Score, Transcript
from rljob.task.rewards.worker import RewardWorker

OUTAGE = 32
"""After this many samples in a row have failed alone, the reward itself is taken to be down."""


class RewardRunner:
    def __init__(self, reward: Reward, spec: Spec) -> None:
        self.reward, self._spec = reward, spec
        limit = 2 if reward.url or reward.judge else reward.concurrency
        self._pool: WorkerPool[RewardWorker] = WorkerPool(
            limit, call_seconds=reward.timeout_seconds
        )
        self._grader = Grader(reward) if reward.url or reward.judge else None
        self._failures = 0
        self._serial = False

    async def start(self, sites: list[Site]) -> None:
        """The first site is this computer."""
        sites = sites if self.reward.spread else sites[:1]
        if self._grader:
            self._grader.start()
        with blaming_user_code(Reason.INVALID_REWARD, f"reward {self.reward.name}: loading it"):
            await self._pool.start([partial(self._start_worker, site) for site in sites])
            self._serial = await self._pool.call(RewardWorker.is_serial)

    async def _start_worker(self, site: Site) -> Remote[RewardWorker]:
        return await site.start(RewardWorker, self.reward, self._spec, site.workspace)

    async def check(self, columns: tuple[str, ...]) -> None:
        await self._pool.call(RewardWorker.check, columns)

    async def close(self) -> None:
        await self._pool.close()
        if self._grader:
            await self._grader.close()

    async def score(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        if self._serial and len(transcripts) > 1:
            return await self._singly(row, transcripts)  # so that each has the whole timeout
        result = await self._call(row, transcripts)
        if isinstance(result, str) and self._serial:
            result = await self._call(row, transcripts)  # its process may have died while idle
        if not isinstance(result, str):
            return result
        if len(transcripts) == 1:
            return [Score(error=result)]
        return await self._singly(row, transcripts)  # one sample may have spoilt the call for all

    async def _singly(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        # In an outage, where each try may cost a whole timeout, one is enough to see it go on.
        first: list[Score] = []
        if self._failures >= OUTAGE:
            first = await self.score(row, transcripts[:1])
            if first[0].error:
                return first * len(transcripts)
        alone = await asyncio.gather(*(self.score(row, [one]) for one in transcripts[len(first) :]))
        return first + [score for (score,) in alone]

    async def _call(self, row: Row, transcripts: list[Transcript]) -> list[Score] | str:
        result: list[Score] | str
        try:
            if self._grader:
                bodies = await self._pool.call(RewardWorker.questions, row, transcripts)
                return await self._grader.score(bodies)
            result = await self._pool.call(RewardWorker.score, row, transcripts)
        except ProcessLost as loss:
            result = str(loss)
        if not isinstance(result, str):
            self._failures = 0
        elif len(transcripts) == 1:
            self._failures += 1
        return result


def total(
    scores: Mapping[str, Score], weights: Mapping[str, float]
) -> tuple[float | None, dict[str, float], str | None]:
    """An episode's reward, its parts and metrics, and why it has no reward if one failed."""
    parts: dict[str, float] = {}
    reward, error = None, None
    for name, score in scores.items():
        for metric, value in score.metrics.items():
            parts[f"{name}/{metric}"] = value
        if score.error:
            error = error or f"reward {name}: {score.error}"
        elif score.value is not None:
            parts[name] = score.value
            reward = (reward or 0.0) + weights.get(name, 1.0) * score.value
    if reward is not None and not math.isfinite(reward):
        error = error or "the weighted sum of the rewards is not a finite number"
    return None if error else reward, parts, error
