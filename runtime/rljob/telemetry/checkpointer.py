"""Stores checkpoints and the run's result, and shows when that fails."""

import asyncio
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from rljob.api.reasons import Reason
from rljob.core.notices import Notices
from rljob.store.checkpoints import CheckpointState
from rljob.store.folder import RunFolder
from rljob.telemetry.history import StepHistory
from rljob.telemetry.staging import Staging


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint to be stored, whose learner's files are in `folder`."""

    folder: Path
    state: CheckpointState
    keep: int
    """How many of the newest checkpoints are to stay."""
    final: bool = False

    @property
    def full_weights(self) -> bool:
        return self.state.identity.full_weights


@dataclass
class Checkpointer:
    """Takes a snapshot to the storage. Each step says whether it worked."""

    folder: RunFolder
    history: StepHistory
    notices: Notices
    protected: Callable[[], Collection[int]]
    """Gives the steps whose checkpoints must be kept, however old."""
    staging: Staging
    _stored: tuple[int, int] | None = None
    """The step and the supervised step of the newest checkpoint."""

    def note_stored(self, state: CheckpointState) -> None:
        self.history.checkpoint, self._stored = state.step, (state.step, state.supervised)

    async def add_history(self, snapshot: Snapshot) -> bool:
        """Give it the history. No later step may have been recorded yet."""
        try:
            await asyncio.to_thread(self.folder.copy_history, snapshot.folder)
        except OSError as problem:
            return self._failed(snapshot, problem)
        return True

    async def store(self, snapshot: Snapshot) -> bool:
        folder, state = self.folder, snapshot.state
        try:
            if self._stored != (state.step, state.supervised):
                await self.staging.wait()
                if snapshot.full_weights:  # it may need the room of those evaluated since the last
                    await self._prune(snapshot)
                await asyncio.to_thread(folder.save, snapshot.folder, state)
                self.note_stored(state)
            await self.staging.trim()
            await self._prune(snapshot)
            if snapshot.final:
                full = snapshot.full_weights
                await asyncio.to_thread(folder.finish, snapshot.folder, full_weights=full)
        except OSError as problem:
            return self._failed(snapshot, problem)
        self.notices.release(Reason.CHECKPOINT_FAILED)
        return True

    async def release(self, snapshot: Snapshot) -> None:
        """Remove its folder, unless that is for `staging` to do."""
        if not snapshot.full_weights:
            await asyncio.to_thread(shutil.rmtree, snapshot.folder)

    async def _prune(self, snapshot: Snapshot) -> None:
        await asyncio.to_thread(self.folder.prune, snapshot.keep, self.protected())

    def _failed(self, snapshot: Snapshot, problem: OSError) -> bool:
        step, supervised = snapshot.state.step, snapshot.state.supervised
        name = f"supervised step {supervised}" if supervised else f"step {step}"
        message = f"{name} was not saved: {problem}. Check the storage's space and health"
        self.notices.hold(Reason.CHECKPOINT_FAILED, message)
        return False
