"""The verdict on a job's model: how it trains, and about how much memory and disk it needs."""

import contextlib
from typing import Any

from rljob.api.engine import adapted_modules
from rljob.api.spec import Spec
from rljob.cli.checks.report import say, skip
from rljob.core.errors import JobError, TransientError
from rljob.core.text import size
from rljob.models import hub, support
from rljob.models.families import Config, family_of, why_unpacked
from rljob.models.quantization import quantization_of
from rljob.store.room import Room

LORA_RATE = 1e-5


def say_family(spec: Spec, config: Config) -> None:
    """Say what the config alone tells, which needs no torch."""
    if family := family_of(config):
        blind = support.why_blind(spec, config)
        sees = "text only" if blind else "text and pictures"
        sees += f", as {blind}" if blind and family.vision else ""
        say(f"  family: {family.title}; trains on {sees}")
        if not blind and support.served_vision(spec, config) != family.vision:
            say("  warning: on CPU replicas a picture gets causal attention, unlike on a GPU")
        adapted = () if spec.training.full_weights else adapted_modules(spec)
        if family.unserved and family.unserved in adapted:
            say(
                f"  warning: vLLM 0.35 does not start with an adapter on this family's "
                f"{family.unserved}. Name the other linear modules in lora.targetModules"
            )
    else:
        say(f"  family: {config.get('model_type')}, which is untested; trains on text only")
    if quantization := quantization_of(config):
        say(f"  weights: {quantization.title}, which the trainer holds as {spec.model.dtype}")
    if why := why_unpacked(config):
        say(f"  way: slow, one sample in a pass, as {why}")
    else:
        say("  way: fast, with many samples packed in a pass")


def say_needs(spec: Spec, config: Config, commit: str | None, model: Any) -> None:
    """Say what the job will need. `model` is on the meta device."""
    from rljob.learner.memory.estimate import Estimate

    estimate = Estimate(spec, model, quantization_of(config), _stored_size(spec, commit))
    trainer, replica = estimate.trainer(), estimate.replica()

    fixed = trainer.weights + trainer.trained
    total = f"{size(fixed + trainer.recomputed)} with gradient checkpointing"
    activations = size(trainer.recomputed)
    if not estimate.recomputes:
        total += f", {size(fixed + trainer.activations)} without"
        activations += f" or {size(trainer.activations)}"
    say(f"  trainer, {_place(spec.trainer.gpus)}: about {total}")
    state = f"weights {size(trainer.weights)}, adapter and optimiser {size(trainer.trained)}"
    if full := spec.training.full_weights:
        state = f"weights, gradients and optimiser {size(fixed)}"
    say(f"    {state}, activations of {trainer.tokens:,} tokens {activations}")

    fixed = replica.weights + replica.updates
    say(
        f"  replica, {_place(spec.inference.gpus)}: about {size(fixed + replica.sample)} for one "
        f"sample, {size(fixed + replica.samples * replica.sample)} for its {replica.samples:,} of "
        "a step at once"
    )
    updates = "room to reload" if full else "adapter slots"
    say(
        f"    weights {size(replica.weights)}, {updates} {size(replica.updates)}, "
        f"KV cache {size(replica.sample)} for each sample of {spec.model.max_length:,} tokens"
    )

    if full:  # see `check_full_weights`
        return
    keep = spec.checkpoint.keep
    say(
        f"  disk: about {size(estimate.download)} for each copy of the model, and "
        f"{size(keep * estimate.checkpoint)} for the checkpoints kept ({keep})"
    )


def check_full_weights(spec: Spec, commit: str | None) -> bool:
    """Advise on a job with full weights, and refuse too little disk. Say if its size is known."""
    if idle := support.idle_lora_fields(spec):
        say(f"  warning: {idle}")
    if spec.training.steps and (rate := spec.training.learning_rate) >= LORA_RATE:
        say(
            f"  warning: training.learningRate is {rate:g}, which suits LoRA. Full weights usually "
            "want about 1e-6: more can destabilise training, and makes each update larger to send"
        )
    room = Room(spec, 0)
    with contextlib.suppress(JobError, TransientError):
        room = Room.of(spec, commit)
    if not room.parameters:
        skip("the room on disk", "the size of the model's weights is not known here")
        return False
    say(
        f"  disk: about {size(room.storage)} of storage for the result and {room.checkpoints} "
        f"checkpoints of {size(room.checkpoint)}, and {size(room.trainer)} on the trainer's own"
    )
    room.check_manifest()
    return True


def _place(gpus: int) -> str:
    return "each GPU" if gpus else "main memory"


def _stored_size(spec: Spec, commit: str | None) -> int:
    """The size of the model's files, or zero if neither cache nor hub tells it."""
    with contextlib.suppress(JobError, TransientError):
        return hub.find_weights(spec.model, commit).size
    return 0
