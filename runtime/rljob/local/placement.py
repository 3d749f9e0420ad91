"""Which of this computer's GPUs and cores each process gets."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.api.workload import SharedGPU


@dataclass(frozen=True)
class Placement:
    spec: Spec
    """With `sharedGPU` set, if the processes have to share."""
    trainer: dict[str, str]
    replicas: list[dict[str, str]]
    """Environment variables."""


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if found.returncode else found.stdout.split()


def place(spec: Spec, gpus: list[str], cores: int) -> Placement:
    counts = [spec.trainer.gpus, *[spec.inference.gpus] * spec.inference.replicas]
    if any(counts) and (spec.shared_gpu or len(gpus) == 1 < sum(counts)) and gpus:
        spec = spec.model_copy(update={"shared_gpu": SharedGPU(mode="TimeSlicing")})
        gpus = gpus[:1] * sum(counts)
    if len(gpus) < sum(counts):
        raise JobError(
            "InvalidManifest",
            f"the job asks for {sum(counts)} GPUs, and this computer has {len(gpus)}. Lower "
            "inference.replicas, or set inference.gpus and trainer.gpus to 0 to use the CPU",
        )
    free = iter(gpus)
    # With no staleness the two sides take turns, and each can have all the cores.
    turns = spec.sync.max_staleness == 0
    shares = [1, *[len(counts) - 1] * (len(counts) - 1)] if turns else [len(counts)] * len(counts)
    trainer, *replicas = (
        {"CUDA_VISIBLE_DEVICES": ",".join(next(free) for _ in range(count))}
        if count
        else {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // share)))}
        for count, share in zip(counts, shares, strict=True)
    )
    return Placement(spec, trainer, replicas)
