"""The parts of the spec that say where a job runs."""

from typing import Annotated, Literal

from pydantic import Field

from rljob.api.base import Section


class Storage(Section):
    url: str | None = Field(default=None, max_length=1024, pattern=r"^[a-z][a-z0-9]*://.+$")
    """An object store, such as `s3://bucket/runs`. Each run gets a folder of its own below it."""


class Inference(Section):
    replicas: int = Field(default=1, ge=1, le=1024)
    """The number of vLLM servers. `kubectl scale` sets it."""
    gpus: int = Field(default=1, ge=0, le=1)
    """The GPUs of each replica. 0 runs on the CPU."""
    gpu_memory_fraction: float | None = Field(default=None, gt=0, le=1)
    """vLLM's share of its GPU's memory: by default 0.9, or less with `sharedGPU`."""
    args: list[Annotated[str, Field(max_length=4096)]] = Field(default=[], max_length=128)
    """More flags for `vllm serve`."""


class Trainer(Section):
    gpus: int = Field(default=1, ge=0, le=1)
    """The GPUs of the trainer. 0 runs on the CPU."""


class SharedGPU(Section):
    mode: Literal["TimeSlicing"]
    """How the cluster lets several pods use one GPU."""
