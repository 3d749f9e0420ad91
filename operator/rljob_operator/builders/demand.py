"""A job's pods by role, and what they ask for as a ResourceQuota counts it."""

import math
from collections import Counter
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from kubernetes.utils import parse_quantity
from msgspec import Struct, ValidationError, convert, field

from rljob_operator.builders import inference, sandbox, teacher, trainer
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Object

Amounts = Counter[str]
"""Thousandths of each resource, by its name in a quota."""

NATIVE = ("cpu", "memory", "ephemeral-storage")
_KNOWN = WeakKeyDictionary[ManagedJob, dict[str, Object]]()


class _Sizes(Struct):
    requests: dict[str, str | float] = field(default_factory=dict)
    limits: dict[str, str | float] = field(default_factory=dict)


class _Container(Struct, rename="camel"):
    resources: _Sizes = field(default_factory=_Sizes)
    restart_policy: str = ""


class _PodSpec(Struct, rename="camel"):
    containers: list[_Container]
    init_containers: list[_Container] = field(default_factory=list)
    resources: _Sizes = field(default_factory=_Sizes)


def controller_of(job: ManagedJob, role: str) -> Object:
    """The StatefulSet or Deployment of a role beside the trainer."""
    if role == "sandbox" and job.sandbox:
        return sandbox.deployment(job, job.sandbox)
    if role == "teacher" and job.spec.own_teacher:
        return teacher.stateful_set(job, job.spec.own_teacher)
    return inference.stateful_set(job)


def templates(job: ManagedJob) -> dict[str, Object]:
    """The pod template of each of the job's roles. Raises TemplateError."""
    if job not in _KNOWN:
        launch = trainer.Launch(1)
        owners = {
            "trainer": trainer.leader_job(job, launch),
            "worker": trainer.worker_job(job, launch),
            **{role: controller_of(job, role) for role in job.replicas},
        }
        _KNOWN[job] = {role: owner["spec"]["template"] for role, owner in owners.items() if owner}
    return _KNOWN[job]


def of_pods(job: ManagedJob, counts: Mapping[str, int]) -> Amounts:
    """The sum for so many pods of each role. It is empty if the job's templates are faulty."""
    total = Amounts()
    try:
        for role, count in counts.items():
            if count and (template := templates(job).get(role)):
                total.update({name: count * n for name, n in _of_pod(template["spec"]).items()})
    except (ValueError, ValidationError, ArithmeticError):
        return Amounts()  # the attempt to create them will say what is wrong
    return total


def _of_pod(spec: Object) -> Amounts:
    pod = convert(spec, _PodSpec)
    beside, peak = Amounts(), Amounts()
    for container in pod.init_containers:
        alone = beside + _of_sizes(container.resources)
        peak |= alone
        if container.restart_policy == "Always":
            beside = alone
    running = sum((_of_sizes(container.resources) for container in pod.containers), beside)
    whole = _of_sizes(_Sizes(requests=pod.resources.requests))
    return Amounts({"pods": 1000, "count/pods": 1000}) + (running | peak | whole)


def _of_sizes(sizes: _Sizes) -> Amounts:
    requests = parse(sizes.limits | sizes.requests)  # a limit alone is also a request
    named = {f"requests.{name}": amount for name, amount in requests.items()}
    named |= {name: amount for name, amount in requests.items() if "/" not in name}
    named |= {f"limits.{name}": n for name, n in parse(sizes.limits).items() if name in NATIVE}
    return Amounts(named)


def parse(quantities: Mapping[str, str | float]) -> Amounts:
    amounts = {name: min(parse_quantity(str(text)), 2**63) for name, text in quantities.items()}
    return Amounts({name: math.ceil(1000 * amount) for name, amount in amounts.items()})


def quantity(thousandths: int) -> str:
    """An amount as Kubernetes writes it, such as 500m or 2Gi."""
    for unit, size in ("Gi", 1000 << 30), ("Mi", 1000 << 20), ("", 1000):
        if thousandths and not thousandths % size:
            return f"{thousandths // size}{unit}"
    return f"{thousandths}m" if thousandths else "0"
