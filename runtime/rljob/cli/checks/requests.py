"""What a job's pods will request of a cluster, and whether that rests on the model's real size."""

import contextlib
from typing import Any

from rljob.api.sizing import needs
from rljob.api.sizing.parameters import ModelSize, as_stated
from rljob.api.spec import Spec
from rljob.api.training import Model
from rljob.api.workload import Resources
from rljob.cli.checks.report import say
from rljob.core.errors import JobError, TransientError
from rljob.models.parameters import count_parameters

TOLERANCE = 0.25
NEGLIGIBLE = 2e8
"""A guess may be off by that share, or by this many parameters."""


def say_requests(spec: Spec, commit: str | None, model: Any) -> None:
    """Say the requests, before any pod template. `model` is on the meta device, or None."""
    _say("the trainer", spec, needs.of_trainer(spec, leader=True), spec.trainer.resources)
    _check_network(spec)
    if spec.samples:
        _say("a replica's vLLM", spec, needs.of_replica(spec), spec.inference.resources)
    _check_size(spec.model, _count(spec, commit, model))
    if teacher := spec.own_teacher:
        _say("a teacher's vLLM", spec, needs.of_teacher(spec, teacher), teacher.resources)
        if not ModelSize.of(teacher.model or "", teacher.parameters).parameters:
            _advise(teacher.model or "", "leave the teacher out. Set teacher.parameters")


def _check_network(spec: Spec) -> None:
    """Warn of a model that would be gathered over TCP. A pod template may add any network."""
    trainer = spec.trainer
    has_device = trainer.pod_template or any("/" in name for name in trainer.resources.limits)
    if spec.shards_model and trainer.gpus and trainer.replicas > 1 and not has_device:
        say(
            "  warning: the trainer is sharded over several pods, and asks for no network device. "
            "Unless the chart's podDefaults add one, NCCL will use TCP, which is far slower. "
            "Add your RDMA or EFA resource to trainer.resources.limits"
        )


def _say(subject: str, spec: Spec, needed: needs.Needs, given: Resources) -> None:
    files = (0 if spec.model.cache else needed.download) + needed.scratch + needed.versions
    stated = given.limits | given.requests
    amounts = (f"{name} {stated.get(name, own)}" for name, own in needed.requests(files).items())
    say(f"  requests of {subject}: {', '.join(amounts)}")


def _count(spec: Spec, commit: str | None, model: Any) -> int:
    """The base model's parameters, or zero if they cannot be counted here."""
    if model is not None:
        full = spec.training.full_weights
        return sum(one.numel() for one in model.parameters() if full or not one.requires_grad)
    with contextlib.suppress(JobError, TransientError):
        return count_parameters(spec.model, commit)
    return 0


def _check_size(model: Model, real: int) -> None:
    taken = ModelSize.of(model.name, model.parameters).parameters
    if real and abs(taken - real) > max(TOLERANCE * real, NEGLIGIBLE):
        basis = f"are for {as_stated(taken)} parameters" if taken else "leave the model out"
        _advise(model.name, f"{basis}. Set model.parameters to {as_stated(real)}")


def _advise(name: str, fault: str) -> None:
    """Warn only of a model that pods download, as that is what fills a node's disk."""
    say(f"  {'' if name.startswith('/') else 'warning: '}these requests {fault}")
