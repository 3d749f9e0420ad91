"""Runs programs, and reads what they take of the GPU and the cores."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import torch

from rljob.local.process import Program

ROLES = {
    "schedulerCores": ("VLLM::EngineCore",),
    "workerCores": ("VLLM::Worker",),
    "apiCores": (" serve ",),
    "sidecarCores": ("rljob.sidecar",),
    "coordinatorCores": ("rljob.coordinator", "multiprocessing.spawn"),
    "learnerCores": ("rljob.learner", "benchmarks.trl_"),
}
"""Each with what its processes have in their command lines."""


@dataclass(frozen=True)
class Reading:
    time: float
    memory: int
    busy: float
    """The share of the last moment in which a kernel ran."""
    cpu_seconds: dict[str, float]


async def watch(programs: list[Program], done: Callable[[], bool]) -> list[Reading]:
    """Run the programs, and take readings until the last of them succeeds or the work is `done`.

    It fails as soon as any program ends otherwise. Nothing that they started is left running.
    """
    readings: list[Reading] = []
    started: set[psutil.Process] = set()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(_kill, started)
        processes = [await stack.enter_async_context(one.running()) for one in programs]
        while processes[-1].returncode != 0:
            tree = [member for process in processes for member in _tree(process.pid)]
            started.update(tree)
            for program, process in zip(programs, processes, strict=True):
                if (code := process.returncode) is not None:
                    cause = f"exit code {code}: {program.last_words()}"
                    raise SystemExit(f"{ending(program.log)}\n{cause}")
            memory, busy = torch.cuda.device_memory_used(), torch.cuda.utilization() / 100
            readings.append(Reading(time.time(), memory, busy, _cpu_seconds(tree)))
            if done():
                break
            await asyncio.sleep(0.25)
    return readings


def ending(log: Path) -> str:
    return f"{log} ends:\n{log.read_text(errors='replace')[-3000:]}"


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


def _tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _kill(processes: set[psutil.Process]) -> None:
    """Kill any that are left, and wait, since the next run needs their memory."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs([process for process in processes if process.is_running()], timeout=10)


def _cpu_seconds(processes: list[psutil.Process]) -> dict[str, float]:
    seconds = dict.fromkeys(ROLES, 0.0)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            for role, marks in ROLES.items():
                if any(mark in command for mark in marks):
                    seconds[role] += sum(process.cpu_times()[:2])
    return seconds
