"""What a command takes of the GPU and the cores while it runs."""

import contextlib
import subprocess
import time
from dataclasses import dataclass
from statistics import fmean

import psutil
import torch

ROLES = {
    "schedulerCores": ("VLLM::EngineCore",),
    "workerCores": ("VLLM::Worker",),
    "apiCores": (" serve ",),
    "sidecarCores": ("rljob.sidecar",),
    "coordinatorCores": ("rljob.coordinator",),
    "learnerCores": ("rljob.learner", "benchmarks.trl_grpo"),
}
"""Each with what its processes have in their command lines."""


@dataclass(frozen=True)
class Reading:
    time: float
    memory: int
    busy: float
    """The share of the last moment in which a kernel ran."""
    cpu_seconds: dict[str, float]


def watch(process: subprocess.Popen[bytes]) -> list[Reading]:
    """Take readings until the process ends."""
    readings, root = [], psutil.Process(process.pid)
    while process.poll() is None:
        memory, busy = torch.cuda.device_memory_used(), torch.cuda.utilization() / 100
        readings.append(Reading(time.time(), memory, busy, _cpu_seconds(root)))
        time.sleep(0.25)
    return readings


def summary(readings: list[Reading], since: float, until: float) -> dict[str, float]:
    """The peak memory is of the whole run, and the rest is of that time."""
    first, *_, last = within = [one for one in readings if since <= one.time <= until]
    cores = {
        role: (seconds - first.cpu_seconds[role]) / (last.time - first.time)
        for role, seconds in last.cpu_seconds.items()
        if seconds
    }
    peak = max(one.memory for one in readings) / 2**30
    return {"peakGiB": peak, "gpuBusy": fmean(one.busy for one in within)} | cores


def _cpu_seconds(root: psutil.Process) -> dict[str, float]:
    seconds = dict.fromkeys(ROLES, 0.0)
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                for role, marks in ROLES.items():
                    if any(mark in command for mark in marks):
                        seconds[role] += sum(process.cpu_times()[:2])
    return seconds
