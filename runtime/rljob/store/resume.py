"""Finds where an attempt starts: its own checkpoint, another run's, or the beginning."""

from dataclasses import dataclass

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.coordinator.ledger import LedgerState
from rljob.store.backends import open_backend
from rljob.store.checkpoints import Checkpoints, CheckpointState
from rljob.store.folder import CODE, ORIGIN, RunFolder
from rljob.store.identity import ModelOrigin, RunIdentity

OWN = "Undo the change, or start a new run in another place"
OTHER = "checkpoint.resumeFrom needs the same model and LoRA shape"


@dataclass(frozen=True)
class StartingPoint:
    origin: ModelOrigin
    state: CheckpointState | None
    own: bool
    """Whether `state` is from this run."""
    code: bytes | None
    damage: list[str]

    @property
    def step(self) -> int:
        return self.state.step if self.state else 0

    def ledger(self, identity: RunIdentity) -> LedgerState:
        """Another run's place among its prompts counts only if the prompts are the same."""
        if self.state is None:
            return LedgerState()
        if not (changed := self.state.identity.prompts_differ(identity)):
            return self.state.ledger
        if self.own:
            raise JobError(
                "InvalidResume",
                f"{changed} has changed since step {self.step}. Undo that, or continue in a "
                "new run with checkpoint.resumeFrom",
            )
        return LedgerState()


def find_start(folder: RunFolder, spec: Spec) -> StartingPoint:
    """Blocks: use a thread."""
    folder.claim()
    source = folder.checkpoints
    state = source.restore(folder.restored)
    own = state is not None
    if not own and (other := spec.checkpoint.resume_from):
        source = Checkpoints(open_backend(other, "checkpoint.resumeFrom"))
        state = _continue(source, other, folder, spec)
    origin = folder.origin(spec, state)
    if state:
        state.identity.check_weights(spec, origin, OWN if own else OTHER)
    folder.write(ORIGIN, origin.model_dump_json(indent=1).encode())
    code = folder.storage.read(CODE) if own else None
    return StartingPoint(origin, state, own, code, list(source.damaged.values()))


def _continue(source: Checkpoints, location: str, folder: RunFolder, spec: Spec) -> CheckpointState:
    try:
        state = source.restore(folder.restored)
    except (PermissionError, NotADirectoryError) as problem:
        message = f"checkpoint.resumeFrom: cannot read {location}: {problem}"
        raise JobError("InvalidResume", message) from None
    if state is None:
        message = f"checkpoint.resumeFrom: {location} is not a run folder with a checkpoint"
        raise JobError("InvalidResume", message)
    if state.step >= spec.training.steps:
        message = (
            f"training.steps must exceed {state.step}, which checkpoint.resumeFrom has reached"
        )
        raise JobError("InvalidResume", message)
    return state
