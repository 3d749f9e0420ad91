"""`rljob continue`: trains a run further, as a new job or in its own folder."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

from rljob.api.manifest import GROUP
from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.cli.selection import Shipment
from rljob.cli.train.launch import DefaultName, NewRun
from rljob.cli.train.origin import RunOrigin
from rljob.core.errors import JobError, Reason
from rljob.store.identity import check_continues


def resume(origin: RunOrigin, steps: str | None, checkpoint: str, new: NewRun) -> None:
    """`steps` is the total, or with a `+` how many more."""
    if not re.fullmatch(r"newest|best|[0-9]{1,9}", checkpoint):
        raise JobError(Reason.INVALID_CHECKPOINT, "--checkpoint takes newest, best or a step")
    if steps is not None and not re.fullmatch(r"\+?[0-9]{1,9}", steps):
        message = "--steps takes the total, such as 200, or how many more, such as +50"
        raise JobError(Reason.INVALID_RESUME, message)
    in_place = origin.is_local and checkpoint == "newest" and not (new.name or new.output)
    _refuse_running(origin, in_place=in_place)
    reached = origin.step_of(checkpoint)
    spec = origin.spec if in_place else origin.resumed(checkpoint)
    if steps is not None:
        total = int(steps) + (reached if steps.startswith("+") else 0)
        training = spec.training.model_copy(update={"steps": total})
        spec = spec.model_copy(update={"training": training})
    spec = new.spec(origin, spec, here=origin.is_local or bool(new.output))
    _refuse_idle(origin, spec, reached, in_place=in_place)
    if not in_place:
        check_continues(spec, origin.spec, reached)

    stem = re.sub(r"-to-[0-9]+(-[0-9]+)?$", "", origin.name)  # as of an earlier `continue`
    default = DefaultName(stem, f"to-{spec.training.steps}")
    folder = Path(origin.location) if in_place else new.folder(origin, default)
    plan = f"from step {reached} to step {spec.training.steps}"
    if folder:
        from rljob.cli.train.run import train
        from rljob.local.job import LocalJob

        code = origin.code_here(spec)
        if in_place:  # the trainer keeps to its own copy, and says if the project's has changed
            code = origin.project or code
        _warn_of_schedule(origin.spec.training, spec.training)
        with contextlib.nullcontext(folder) if in_place else new.reserved(folder, default) as own:
            print(f"Continuing {origin.name} {plan}")
            train(own.name, LocalJob(spec, code, own, origin.project))
        return
    job = new.submit(origin, spec, default, Shipment())
    _warn_of_schedule(origin.spec.training, spec.training)
    watch = shlex.join(["kubectl", "rljob", "watch", job.name, *origin.cluster.flags])
    print(f"rljob.{GROUP}/{job.name} created. It continues {origin.name} {plan}")
    print(f"Follow it with: {watch}")


def _refuse_running(origin: RunOrigin, *, in_place: bool) -> None:
    name = origin.name
    at_rest = origin.status.finished or origin.status.phase == "Suspended"
    if origin.job and not (origin.job.gone or at_rest):
        edit = shlex.join(["kubectl", "edit", "rljob", name, *origin.cluster.flags])
        problem = f"{name} has not ended, and training.steps can change while it runs"
        raise JobError(Reason.INVALID_RESUME, f"{problem}: use `{edit}`, or submit it again")
    if in_place and origin.source.in_use:
        raise JobError(Reason.INVALID_RESUME, f"{name} is training now. Wait for its end")
    if in_place and not origin.source.has_ended(origin.status):
        problem = f"{name} has not ended, and a cluster's job may be writing to it"
        raise JobError(Reason.INVALID_RESUME, f"{problem}. Continue in a new folder, with -o DIR")


def _refuse_idle(origin: RunOrigin, spec: Spec, reached: int, *, in_place: bool) -> None:
    """Refuse a total that leaves nothing to do: no step, no supervised step and no result."""
    total, warm = spec.training.steps, origin.status.warm_start
    warming = not reached and spec.warm_start and warm and warm.step < spec.warm_start.steps
    lacks_result = in_place and total == reached and origin.status.phase != "Succeeded"
    if total <= reached and not (warming or lacks_result):
        more = total if 0 < total < reached else max(reached, 10)
        raise JobError(
            Reason.INVALID_RESUME,
            f"the checkpoint is of step {reached}, so training to step {total} would do nothing. "
            f"Give a higher total in --steps, or how many more, as in --steps +{more}",
        )


def _warn_of_schedule(old: Training, new: Training) -> None:
    if new.schedule != "Constant" and new.steps > old.steps and new.schedule == old.schedule:
        print(
            f"warning: the {new.schedule} schedule now ends at step {new.steps}, not {old.steps}, "
            "so the learning rate goes up again. To choose it, set training.schedule=Constant and "
            "training.learningRate",
            file=sys.stderr,
        )
