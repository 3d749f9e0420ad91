"""The user's advantage function: the event loop's side. `worker.py` is the other."""

from functools import partial

from rljob.core.errors import JobError, Reason, TransientError
from rljob.core.processes.pool import WorkerPool
from rljob.task.advantages.worker import FIELD, AdvantageWorker
from rljob.task.code.sites import Site, blaming_user_code

SECONDS = 60


class AdvantageFunction:
    """Any fault of the function fails the job, as it would spoil every group alike."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._pool = WorkerPool[AdvantageWorker](1, call_seconds=SECONDS)

    async def start(self, site: Site, group_size: int) -> None:
        """Load it, and try it on made-up groups: a full one, the smallest, and one all equal."""
        with blaming_user_code(Reason.INVALID_ALGORITHM, f"{FIELD}: loading it"):
            start = partial(site.start, AdvantageWorker, self._reference, site.workspace)
            await self._pool.start([start])
        rewards = [(1.0, 0.0, 0.5)[index % 3] for index in range(group_size)]
        for trial in rewards, rewards[:2], [0.0] * group_size:
            await self(trial, list(range(3, 3 + len(trial))))

    async def __call__(self, rewards: list[float], lengths: list[int]) -> list[float]:
        try:
            return await self._pool.call_or_retry(AdvantageWorker.advantages, rewards, lengths)
        except TransientError as loss:
            message = f"{FIELD}: {self._reference} keeps failing: {loss.message}"
            raise JobError(Reason.INVALID_ALGORITHM, message) from None

    async def close(self) -> None:
        await self._pool.close()
