"""The one checkpoint of full weights on the trainer's own disk."""

import asyncio
import contextlib
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from rljob.core.errors import Reason, TransientError
from rljob.core.retry import retrying
from rljob.store.checkpoints import CheckpointState
from rljob.store.layout import TRAINING_STATE

TRIES = 3
Save = Callable[[], Awaitable[Path]]
"""Asks the learner for its files of a checkpoint, and returns their folder."""
Written = Callable[[Path], Awaitable[None]]
"""Returns once the learner has filled that folder, or raises an OSError."""


class Staging:
    """Keeps a checkpoint's folder until the next, so that no step is written twice."""

    def __init__(self, written: Written) -> None:
        self._written = written
        self._folder: Path | None = None
        self._steps: tuple[int, int] | None = None

    async def begin(self, save: Save, state: CheckpointState) -> Path:
        """The folder of these steps, which the learner may still be writing."""
        steps = state.step, state.supervised
        if not self._folder or steps != self._steps:
            with contextlib.suppress(OSError):
                await self.wait()
            await self._remove()
            self._folder, self._steps = await save(), steps
        return self._folder

    @retrying(tries=TRIES, only=[Reason.CHECKPOINT_FAILED])
    async def complete(self, save: Save, state: CheckpointState) -> Path:
        """The same folder once it is whole. If the learner cannot write it, the attempt ends."""
        try:
            folder = await self.begin(save, state)
            await self.wait()
        except OSError as problem:
            message = f"the final checkpoint was not saved: {problem}. Give the trainer more disk"
            raise TransientError(Reason.CHECKPOINT_FAILED, message) from None
        return folder

    async def wait(self) -> None:
        """Return once the folder is whole. If it never will be, remove it and raise an OSError."""
        try:
            if self._folder:
                await self._written(self._folder)
        except OSError:
            await self._remove()
            raise

    async def trim(self) -> None:
        """Keep only what the run's result needs, now that the storage has the checkpoint."""
        if self._folder:
            await asyncio.to_thread(shutil.rmtree, self._folder / TRAINING_STATE, True)

    async def _remove(self) -> None:
        folder, self._folder = self._folder, None
        if folder:
            await asyncio.to_thread(shutil.rmtree, folder, True)
