"""What must stay the same for a checkpoint to continue a run."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field

from rljob.api.base import Message
from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason
from rljob.store.layout import FORMAT

OTHER_REMEDY = "checkpoint.resumeFrom needs the same model and LoRA shape, and training.weights"


class ModelOrigin(Message):
    """`run.json`: the base model's commit, written first so that all attempts load the same."""

    format: int = FORMAT
    model: str
    revision: str
    commit: str | None = None

    def matches(self, spec: Spec) -> bool:
        return (self.model, self.revision) == (spec.model.name, spec.model.revision)


class RunIdentity(Message):
    """The model, LoRA shape, dataset fingerprint and seed that a checkpoint was trained with."""

    origin: ModelOrigin
    lora: dict[str, Any]
    dataset: str
    seed: int
    weights: str | None = None
    """The digest of the base weights, for a model in a folder. Older checkpoints have none."""
    full_weights: bool = Field(default=False, exclude_if=lambda full: not full)
    """Whether all weights are trained. Then `lora` is empty."""

    @classmethod
    def of(cls, spec: Spec, origin: ModelOrigin, weights: str | None, dataset: str) -> Self:
        return cls(
            origin=origin,
            lora=_shape(spec),
            dataset=dataset,
            seed=spec.training.seed,
            weights=weights,
            full_weights=spec.training.full_weights,
        )

    def check_kind(self, spec: Spec, remedy: str) -> None:
        """Refuse to continue an adapter with full weights, or the reverse."""
        if self.full_weights != spec.training.full_weights:
            saved = "Full" if self.full_weights else "LoRA"
            fault = f"training.weights is {spec.training.weights}, but the checkpoint has {saved}"
            raise JobError(Reason.INVALID_RESUME, f"{fault}. {remedy}")

    def check_weights(
        self, spec: Spec, origin: ModelOrigin, weights: str | None, remedy: str
    ) -> None:
        """Refuse a base model or a LoRA shape that the checkpoint was not made for."""
        self.check_kind(spec, remedy)
        saved = {"model.name": self.origin.model, "model.revision": self.origin.commit, **self.lora}
        wanted = {"model.name": origin.model, "model.revision": origin.commit, **_shape(spec)}
        differences = [
            f"{name} is {value}, but the checkpoint has {saved[name]}"
            for name, value in wanted.items()
            if saved[name] != value
        ]
        if origin.model == self.origin.model and self.weights not in (None, weights):
            differences.append(f"model.name: {origin.model} now holds other weights")
        if differences:
            raise JobError(Reason.INVALID_RESUME, f"{'; '.join(differences)}. {remedy}")

    def prompts_differ(self, other: Self) -> str | None:
        if self.dataset != other.dataset:
            return "the dataset"
        return "training.seed" if self.seed != other.seed else None


def check_steps(spec: Spec, reached: int, supervised: int = 0) -> None:
    """Refuse a `checkpoint.resumeFrom` that has gone further than the spec asks."""
    if spec.warm_start and supervised > spec.warm_start.steps:
        raise JobError(
            Reason.INVALID_RESUME,
            f"warmStart.steps must be at least {supervised}, which checkpoint.resumeFrom has "
            f"reached. For a new warm start from its result, use {result_field(spec)}",
        )
    only_evaluates = not spec.training.steps and spec.evaluation and not spec.warm_start
    if reached and reached >= spec.training.steps and not only_evaluates:
        fault = f"training.steps must exceed {reached}, which checkpoint.resumeFrom has reached"
        raise JobError(Reason.INVALID_RESUME, fault)


def check_continues(spec: Spec, parent: Spec, reached: int) -> None:
    """Refuse a `checkpoint.resumeFrom`, as far as the other run's spec and step can show."""
    check_steps(spec, reached)
    old, new = (ModelOrigin(model=one.model.name, revision="") for one in (parent, spec))
    RunIdentity.of(parent, old, None, "").check_weights(spec, new, None, OTHER_REMEDY)


def no_checkpoint(step: int, kept: Iterable[int]) -> str:
    return f"there is no checkpoint of step {step}, but of {', '.join(map(str, sorted(kept)))}"


def result_field(spec: Spec) -> str:
    """The field with which a new job starts from the result of one like this."""
    return "model.name" if spec.training.full_weights else "lora.initFrom"


def _shape(spec: Spec) -> dict[str, Any]:
    if spec.training.full_weights:
        return {}
    return {
        "lora.rank": spec.lora.rank,
        "lora.alpha": spec.lora.alpha,
        "lora.targetModules": sorted(spec.lora.target_modules),
        "lora.experts": spec.lora.experts,
    }
