"""Finds where an attempt starts: its own checkpoint, another run's, or the beginning.

Nothing here writes to a run's folder, so a refused attempt leaves it as it was. Every call blocks.
"""

import functools
import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rljob.api.spec import Spec
from rljob.api.status import Status
from rljob.core.errors import JobError, Reason, Unreadable
from rljob.models import hub
from rljob.store import layout
from rljob.store.backends import Backend, open_backend, storage_errors
from rljob.store.checkpoints import (
    Admit,
    Checkpoints,
    CheckpointState,
    LedgerState,
    Wanted,
    to_serve,
    to_train,
)
from rljob.store.evaluations import read_evaluations
from rljob.store.folder import RunFolder
from rljob.store.identity import (
    OTHER_REMEDY,
    ModelOrigin,
    RunIdentity,
    check_steps,
    no_checkpoint,
    result_field,
)
from rljob.store.inheritance import Inheritance
from rljob.store.mirror import FETCH_CHECKPOINTS, is_fetched
from rljob.store.recipe import ONLY_AT_THE_START, Change, Recipe, RecipeLog, settings_of, summary

OWN_REMEDY = "Undo the change, or start a new run in another place"
EVALUATED = "this folder holds a finished evaluation, which would be lost"
T = TypeVar("T")


@dataclass(frozen=True)
class StartingPoint:
    """The model, checkpoint, code and recipe that an attempt starts from."""

    origin: ModelOrigin
    weights: str | None
    """The digest of the base weights, if no commit names them."""
    state: CheckpointState | None
    own: bool
    """Whether `state` is from this run."""
    inheritance: Inheritance
    code: bytes | None
    recipes: RecipeLog
    unsaved: RecipeLog
    """The recipes of steps that no checkpoint has, and that this attempt will replace."""
    blank: bool
    """Whether the folder holds no step and no result, and so nothing that could be lost."""
    finished: bool
    evaluated: bool
    """Whether the folder holds a finished evaluation with no learner. `unsaved` is its recipe."""
    damaged_checkpoints: list[str]
    damaged_files: list[str]

    @property
    def step(self) -> int:
        return self.state.step if self.state else 0

    @property
    def supervised(self) -> int:
        return self.state.supervised if self.state else 0

    def is_warm(self, spec: Spec) -> bool:
        """Whether no supervised steps are to come. Once a step of RL is made, none ever do."""
        return not spec.warm_start or self.step > 0 or self.supervised >= spec.warm_start.steps

    def is_complete(self, spec: Spec) -> bool:
        """Whether the run has finished, and the spec asks for no more."""
        return self.finished and self.step >= spec.training.steps and self.is_warm(spec)

    def only_evaluates(self, spec: Spec) -> bool:
        """Whether a new run is to make no step, and so is meant to differ from any parent."""
        return not (self.own or spec.training.steps or spec.warm_start)

    def ledger(self, identity: RunIdentity) -> LedgerState:
        """Where to go on in the dataset. Another run's place counts only for the same prompts."""
        if self.state is None or not self.step:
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

    def changes(self, spec: Spec, digests: Mapping[str, str]) -> list[Change]:
        """How the recipe has changed. A finished run refuses settings that no step would use."""
        self.recipes.digests = self.unsaved.digests = digests
        if self.evaluated:
            self._refuse_other_evaluation(spec)
        if self.only_evaluates(spec):
            return []
        if not self.state:
            return self.unsaved.changes(spec)
        changes = self.recipes.changes(spec)
        if not self.own:
            return [change for change in changes if change.subject not in ONLY_AT_THE_START]
        # A first evaluation can still be made, of the last step.
        before = self.recipes.recipes[-1].settings if self.recipes.recipes else {}
        spared = () if any(path.startswith("evaluation.") for path in before) else "evaluation."
        idle = [c for c in changes if c.is_setting and not c.subject.startswith(spared)]
        if idle and self.is_complete(spec):
            raise JobError(
                Reason.INVALID_RESUME,
                f"this folder holds a run that finished at step {self.step} with other settings: "
                f"{summary(idle)}. Start a new run in another place, or raise training.steps to "
                "continue this one",
            )
        return changes

    def _refuse_other_evaluation(self, spec: Spec) -> None:
        changes = self.unsaved.changes(spec)
        if [recipe.step for recipe in self.unsaved.recipes] != [self.step]:
            changes.append(Change("the step"))
        if changes:
            message = f"{EVALUATED}. This one differs in {summary(changes)}. {OWN_REMEDY}"
            raise JobError(Reason.INVALID_RESUME, message)


@dataclass
class RunFiles:
    """Reads a run's small files. One that is damaged counts as absent, and is noted."""

    storage: Backend
    damaged: list[str] = field(default_factory=list)

    def read(self, name: str, parse: Callable[[bytes], T]) -> T | None:
        try:
            return None if (data := self.storage.read(name)) is None else parse(data)
        except (ValueError, TypeError, LookupError, tarfile.TarError):
            self.damaged.append(name)
            return None


def find_start(
    folder: RunFolder, spec: Spec, check_room: Callable[[str | None], None]
) -> StartingPoint:
    """Fetch the checkpoint to start from, and refuse one of another model or LoRA shape.

    `check_room` is given the model's commit before a checkpoint's large files are fetched.
    """

    def admit(remedy: str, state: CheckpointState) -> None:
        state.identity.check_kind(spec, remedy)
        if state.identity.origin.matches(spec):
            check_room(state.identity.origin.commit)

    if spec.standalone:
        _refuse_training_run(folder)
    files = parent = RunFiles(folder.storage)
    source = folder.checkpoints
    state = source.restore(folder.restored, functools.partial(admit, OWN_REMEDY))
    own = state is not None
    status = files.read(layout.STATUS, Status.model_validate_json) or Status()
    result, last = layout.result(full_weights=spec.training.full_weights)
    finished = last in folder.storage.names(result)
    _refuse_stale_copy(folder, state, status)
    lost = _lost_checkpoint(spec, state, status, has_result=finished)
    has_ended = not own and status.phase == "Succeeded"
    evaluated = has_ended and bool(read_evaluations(folder.storage)[0])
    if evaluated and not spec.standalone:
        raise JobError(Reason.INVALID_RESUME, f"{EVALUATED}. Start a new run in another place")
    inheritance = files.read(layout.PARENT, Inheritance.model_validate_json) if own else None
    if not own and (other := spec.checkpoint.resume_from):
        wanted = to_serve if spec.standalone else to_train
        source, state = _continue(
            other, folder.restored, spec, functools.partial(admit, OTHER_REMEDY), wanted
        )
        parent = RunFiles(source.storage)
        inheritance = Inheritance.of(source.storage, state.step, spec)
    origin = _origin(spec, state, files.read(layout.ORIGIN, ModelOrigin.model_validate_json))
    weights = hub.weights_digest(spec.model)
    stepped = status.step or (status.warm_start and status.warm_start.step)
    if state:
        state.identity.check_weights(spec, origin, weights, OWN_REMEDY if own else OTHER_REMEDY)
    learns = not spec.standalone
    return StartingPoint(
        origin=origin,
        weights=weights,
        state=state,
        own=own,
        inheritance=inheritance or Inheritance(),
        code=files.read(layout.CODE, _whole_archive) if own else None,
        recipes=_recipes(folder.restored, parent, state.step) if state and learns else RecipeLog(),
        unsaved=(None if state and learns else files.read(layout.RECIPE, RecipeLog)) or RecipeLog(),
        blank=not (own or evaluated or stepped or folder.storage.read(layout.METRICS)),
        finished=finished and status.phase in ("Succeeded", Status().phase),
        evaluated=evaluated,
        damaged_checkpoints=list(source.damaged.values()) or lost,
        damaged_files=files.damaged,
    )


def check_resume(spec: Spec) -> None:
    """Raise the JobError with which a new run would refuse its `checkpoint.resumeFrom`."""
    if location := spec.checkpoint.resume_from:
        with tempfile.TemporaryDirectory() as scratch:
            _, state = _continue(location, Path(scratch), spec, lambda _: None, lambda _: False)
        here = Path(spec.model.name).is_dir()  # else only the pods may have it
        weights = hub.weights_digest(spec.model) if here else state.identity.weights
        state.identity.check_weights(spec, _origin(spec, state, None), weights, OTHER_REMEDY)


def _refuse_training_run(folder: RunFolder) -> None:
    """An evaluation with no learner has no history of its own, and would replace this one."""
    if folder.checkpoints.steps() or folder.storage.read(layout.METRICS):
        problem = "this folder holds a run that has trained, which evaluation.standalone replaces"
        remedy = "Evaluate in another place, and name this one in checkpoint.resumeFrom"
        raise JobError(Reason.INVALID_RESUME, f"{problem}. {remedy}")


def _refuse_stale_copy(folder: RunFolder, state: CheckpointState | None, status: Status) -> None:
    """A copy's history may have been fetched later than its checkpoints, and would be cut back."""
    saved = status.checkpoint.step if status.checkpoint else 0
    if (state.step if state else 0) < saved and is_fetched(Path(folder.location)):
        problem = f"this folder is a copy that lacks the checkpoint of step {saved}"
        raise JobError(Reason.INVALID_RESUME, f"{problem}. {FETCH_CHECKPOINTS}")


def _lost_checkpoint(
    spec: Spec, state: CheckpointState | None, status: Status, *, has_result: bool
) -> list[str]:
    """Say that the newest checkpoint is gone. Refuse if going on would replace results."""
    saved = status.checkpoint.step if status.checkpoint else 0
    if not state and (has_result or saved):
        problem = f"this folder holds a run, but {layout.CHECKPOINTS}/ has no checkpoint of it"
    elif not state or state.step >= saved:
        return []
    elif status.phase != "Succeeded":
        return [f"the checkpoint of step {saved} is gone"]
    else:
        problem = f"this run has finished, but its checkpoint of step {saved} is gone or damaged"
    result, _ = layout.result(full_weights=spec.training.full_weights)
    raise JobError(
        Reason.INVALID_RESUME,
        f"{problem}. Training would replace its results, so start a new run in another place. "
        f"{result_field(spec)} takes its {result}, if it has one",
    )


def _origin(spec: Spec, state: CheckpointState | None, recorded: ModelOrigin | None) -> ModelOrigin:
    """The model's commit: the one that this run or its parent uses, else the hub's newest."""
    for origin in (state.identity.origin if state else None, recorded):
        if origin and origin.matches(spec):
            return origin
    model = spec.model
    return ModelOrigin(model=model.name, revision=model.revision, commit=hub.resolve(model))


def _continue(
    location: str, target: Path, spec: Spec, admit: Admit, wanted: Wanted
) -> tuple[Checkpoints, CheckpointState]:
    source = Checkpoints(open_backend(location, "checkpoint.resumeFrom"))
    step = spec.checkpoint.resume_step
    with storage_errors(Reason.INVALID_RESUME, f"checkpoint.resumeFrom: cannot read {location}"):
        state = source.restore(target, admit, wanted, step)
        if state is None and step is not None and (kept := set(source.steps()) - {step}):
            raise JobError(
                Reason.INVALID_RESUME, f"checkpoint.resumeStep: {no_checkpoint(step, kept)}"
            )
    if state is None:
        fault = f"checkpoint.resumeFrom: {location} is not a run folder with a checkpoint"
        raise Unreadable(Reason.INVALID_RESUME, fault)
    check_steps(spec, state.step, state.supervised)
    return source, state


def _recipes(checkpoint: Path, files: RunFiles, step: int) -> RecipeLog:
    """A checkpoint's recipes. For one from before they were recorded, the run's spec stands in."""
    if (checkpoint / layout.RECIPE).exists():
        return RecipeLog((checkpoint / layout.RECIPE).read_bytes())
    log = RecipeLog()
    if settings := files.read(layout.SPEC, lambda text: settings_of(dict(json.loads(text)))):
        log.recipes.append(Recipe(step=step, settings=settings))
    return log


def _whole_archive(data: bytes) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        tar.getmembers()
        if data[tar.offset :].strip(b"\0") or len(data) - tar.offset < 2 * tarfile.BLOCKSIZE:
            raise ValueError("it lacks its end")
    return data
