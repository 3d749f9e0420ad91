"""Finds where an attempt starts: its own checkpoint, another run's, or the beginning."""

from dataclasses import dataclass

from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason, fail_as
from rljob.models import hub
from rljob.store.backends import open_backend
from rljob.store.checkpoints import Checkpoints, CheckpointState, LedgerState
from rljob.store.folder import RunFolder
from rljob.store.identity import ModelOrigin, RunIdentity
from rljob.store.layout import CODE, ORIGIN

OWN_REMEDY = "Undo the change, or start a new run in another place"
OTHER_REMEDY = "checkpoint.resumeFrom needs the same model and LoRA shape"


@dataclass(frozen=True)
class StartingPoint:
    """The model, checkpoint and code that an attempt starts from."""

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
        """Where to go on in the dataset. Another run's place counts only for the same prompts."""
        if self.state is None:
            return LedgerState()
        if not (changed := self.state.identity.prompts_differ(identity)):
            return self.state.ledger
        if self.own:
            raise JobError(
                Reason.INVALID_RESUME,
                f"{changed} has changed since step {self.step}. Undo that, or continue in a "
                "new run with checkpoint.resumeFrom",
            )
        return LedgerState()


def find_start(folder: RunFolder, spec: Spec) -> StartingPoint:
    """Claim the folder, and fetch the checkpoint to start from. This blocks: use a thread."""
    folder.claim()
    source = folder.checkpoints
    state = source.restore(folder.restored)
    own = state is not None
    if not own and (other := spec.checkpoint.resume_from):
        source = Checkpoints(open_backend(other, "checkpoint.resumeFrom"))
        state = _continue(source, other, folder, spec)
    origin = _origin(folder, spec, state)
    if state:
        state.identity.check_weights(spec, origin, OWN_REMEDY if own else OTHER_REMEDY)
    folder.write(ORIGIN, origin.model_dump_json(indent=1).encode())
    code = folder.storage.read(CODE) if own else None
    return StartingPoint(origin, state, own, code, list(source.damaged.values()))


def _origin(folder: RunFolder, spec: Spec, state: CheckpointState | None) -> ModelOrigin:
    """The model's commit: the one that this run or its parent uses, else the hub's newest."""
    recorded = folder.storage.read(ORIGIN)
    known = [state.identity.origin] if state else []
    known += [ModelOrigin.model_validate_json(recorded)] if recorded else []
    return next((origin for origin in known if origin.matches(spec)), None) or ModelOrigin(
        model=spec.model.name, revision=spec.model.revision, commit=hub.resolve(spec.model)
    )


def _continue(source: Checkpoints, location: str, folder: RunFolder, spec: Spec) -> CheckpointState:
    failure = f"checkpoint.resumeFrom: cannot read {location}"
    with fail_as(Reason.INVALID_RESUME, failure, PermissionError, NotADirectoryError):
        state = source.restore(folder.restored)
    if state is None:
        fault = f"checkpoint.resumeFrom: {location} is not a run folder with a checkpoint"
    elif state.step >= spec.training.steps:
        fault = f"training.steps must exceed {state.step}, which checkpoint.resumeFrom has reached"
    else:
        return state
    raise JobError(Reason.INVALID_RESUME, fault)
