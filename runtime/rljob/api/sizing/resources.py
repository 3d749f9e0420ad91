"""Fills in the requests and limits that no template has given a container."""

import contextlib
import math
from typing import Annotated, Any, Literal

from pydantic import Field

from rljob.api.base import Section
from rljob.api.sizing.needs import CPU, DISK, bytes_quantity, cpu_quantity
from rljob.api.workload import TemplateError, amount_in, merge

GPU = "nvidia.com/gpu"
GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
GPU_KINDS = (GPU, "nvidia.com/mig-")
"""How the names of GPUs start, as in nvidia.com/gpu.shared. Network cards share the domain."""
LEAST_CORES = {"sidecar": 1, "sandbox": 1, "vllm": 2, "trainer": 2}
"""The floor of a derived CPU limit. A container that requests little is still not to crawl."""


class PodResources(Section):
    """What is filled in where no template gives a container's requests or limits."""

    derive: list[Literal["cpu", "memory", "ephemeral-storage"]] = Field(
        default=["cpu", "memory", "ephemeral-storage"]
    )
    limit_ratio: dict[Literal["cpu", "memory"], Annotated[float, Field(ge=1)]] = Field(default={})
    """A limit, as a multiple of the request."""


def filled_in(
    pod: dict[str, Any], container: dict[str, Any], derived: dict[str, str], policy: PodResources
) -> dict[str, Any]:
    """The `resources` of a container in this pod's spec, if it needs the `derived` requests."""
    name = container["name"]
    given, of_pod = _given(container, f"container {name}"), _given(pod, "the pod")
    requests, limits = given["requests"], given["limits"]
    pooled = of_pod["requests"] | of_pod["limits"]  # a container's could contradict these
    for resource, request in derived.items():
        limit = limits.get(resource)
        if name == "sidecar" and resource != DISK:  # it asks for little, however high its limit
            if limit is not None:
                request = min(request, limit, key=lambda one: _amount(name, one))
            requests.setdefault(resource, request)
        elif limit is not None:
            requests.setdefault(resource, limit)  # as Kubernetes would
        elif resource in policy.derive and resource not in pooled:
            requests.setdefault(resource, request)
    for resource, ratio in policy.limit_ratio.items():
        if resource not in limits | pooled:
            base = _amount(name, requests.get(resource, 0)) or amount_in(derived[resource])
            limit = ratio * base
            cores = max(limit, LEAST_CORES[name])
            limits[resource] = cpu_quantity(cores) if resource == CPU else bytes_quantity(limit)
    return given


def _given(owner: dict[str, Any], path: str) -> dict[str, Any]:
    """A copy of a container's or a pod's `resources`, which has both of its maps."""
    given = merge({"requests": {}, "limits": {}}, owner.get("resources", {}), f"{path}: resources")
    return {"requests": {}, "limits": {}} | given


def _amount(container: str, quantity: int | str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(amount := amount_in(quantity)):
            return amount
    raise TemplateError(f"{quantity!r} in the resources of container {container} is no quantity")
