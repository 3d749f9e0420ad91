"""Runs TRL and `rljob run` one after the other on one GPU, and compares trained tokens a second.

python -m benchmarks.throughput 4b
python -m benchmarks.throughput reference --run trl trl-async default on-policy
python -m benchmarks.throughput full-long --run trl default
python -m benchmarks.throughput moe --run on-policy replay replay-experts
"""

import argparse
import asyncio
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import systems, usage
from benchmarks.systems import STALENESS, VARIANTS, rljob_command
from benchmarks.workloads import WORKLOADS, prepare
from rljob.local.process import Program, loopback
from rljob.store.layout import CHECKPOINTS

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
MANY_ENDS = {"VLLM_MAX_STOP_TOKEN_IDS": "512"}
AVERAGED = (
    *("tokens", "staleness", "mismatchKL", "syncSeconds", "waitSeconds", "routingAgreement"),
    *("logprobGap", "staleSamples", "concurrencyCap", "compilations", "gradNorm"),
    *("samplerKL", "entropy"),
)
SHOWN = (
    *("stepSeconds", "tokens", "reward", "staleSamples", "concurrencyCap"),
    *("patchBytes", "pauseSeconds", "mismatchKL", "samplerKL"),
)
LEARNT = 0.9
SETTLING_STEPS = 12
"""The most further steps that TRL's concurrency gets to settle."""
CHECKPOINT_STEP = 10
"""The first that is saved, by default."""
BEFORE_CHECKPOINT, WITH_CHECKPOINT = slice(3, 9), slice(9, 15)
"""Steps 4 to 9, and 10 to 15. Steps come in threes, so only such sums can be compared."""
GRACE_SECONDS = 5
"""Too short for a last checkpoint of full weights, which nobody needs."""

Line = dict[str, Any]


def run(
    command: list[str],
    log: Path,
    *,
    server: list[str] | None = None,
    environment: Mapping[str, str] = {},
    done: Callable[[], bool] = lambda: False,
) -> list[usage.Reading]:
    """Run a command, beside TRL's vLLM if `server` is given, until it ends or is `done`."""
    host = OFFLINE | LOOPBACK | MANY_ENDS | {"PYTHONUNBUFFERED": "1", **environment}
    programs = []
    if server:
        programs.append(Program(server, host, log.with_suffix(".vllm.log"), grace_seconds=2))
    own = host | {"MASTER_PORT": str(free_port())}
    programs.append(Program(command, own, log, grace_seconds=GRACE_SECONDS))
    for program in programs:
        program.log.unlink(missing_ok=True)
    return asyncio.run(usage.watch(programs, done))


def free_port() -> int:
    with loopback() as sock:
        return sock.getsockname()[1]


def settled(caps: Sequence[float]) -> bool:
    """Whether a concurrency cap stands still, or moves both ways around what the cache allows."""
    never_falls, never_rises = list(caps) == sorted(caps), list(caps) == sorted(caps, reverse=True)
    return never_falls == never_rises


def timed_steps(history: list[Line], warm_up: int, count: int) -> slice | None:
    """The first `count` steps in a row, after the warm-up, with a settled concurrency.

    A run that has learnt its task ends there: TRL drops groups of equal rewards, and would starve.
    """
    if (learnt := steps_to_learn(history)) and learnt > warm_up:
        return slice(warm_up, learnt)
    caps = [line.get("concurrencyCap", 0) for line in history]
    for start in range(warm_up, len(history) - count + 1):
        if settled(caps[start - 1 : start + count]):
            return slice(start, start + count)
    return None


def steps_to_learn(history: list[Line]) -> int | None:
    return next((step for step, line in enumerate(history, 1) if line["reward"] >= LEARNT), None)


def read_history(output: Path) -> list[Line]:
    """The whole lines that a run has written so far."""
    path = output / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def measure(options: argparse.Namespace, variant: str, scratch: Path) -> dict[str, float]:
    # The first batches are generated side by side, and over a run's last steps generation runs out.
    # Both would flatter a system. So a run is given more steps, and stopped once the rest is timed.
    ahead = STALENESS if variant in ("default", "trl-async") else 0
    workload = WORKLOADS[options.workload]
    warm_up, count = 1 + ahead, options.steps or workload.steps
    delivers = workload.full_weights and variant in VARIANTS
    saves = delivers and options.checkpoint
    steps = max(warm_up + count, WITH_CHECKPOINT.stop if saves else 0) + ahead
    output = options.folder / "runs" / f"{options.workload}-{variant}"
    shutil.rmtree(output, ignore_errors=True)
    output.parent.mkdir(exist_ok=True)
    log, server, environment, shown = output.with_suffix(".log"), None, {}, 0
    if variant == "trl-async":
        port = free_port()
        command = systems.trl_async_command(options, steps + SETTLING_STEPS, output, port)
        server = systems.trl_server_command(options, port)
        environment = systems.trl_server_environment(options)
    elif variant == "trl":
        command = systems.trl_command(options, steps, output)
    else:
        command = rljob_command(options, variant, steps, output)
        environment = {"TMPDIR": str(scratch)}  # a run that is killed leaves its files there

    def done() -> bool:
        nonlocal shown
        if b"restarting the " in log.read_bytes():  # we would carry on, and time the outage
            raise SystemExit(usage.ending(log))
        history = read_history(output)
        for step, line in enumerate(history[shown:], shown + 1):
            figures = {key: line[key] for key in SHOWN if line.get(key) is not None}
            show(f"  {variant} step {step}", figures)
        shown = len(history)
        if saves and (shown < WITH_CHECKPOINT.stop or not stored_at(output)):
            return False
        return timed_steps(history, warm_up, count) is not None

    readings = run(command, log, server=server, environment=environment, done=done)
    history = read_history(output)
    if not (timed := timed_steps(history, warm_up, count)):
        raise SystemExit(f"{variant} did not settle in {len(history)} steps: see {log}")
    result = summarise(history, timed, readings)
    if delivers:
        shards = (options.folder / options.workload / "model").glob("*.safetensors")
        size = sum(shard.stat().st_size for shard in shards)
        result |= delivery(history, size)
    if saves:
        result |= checkpoint_cost(history, stored_at(output))
    return result


def stored_at(output: Path) -> float:
    """When a run's first checkpoint was moved into place, or 0."""
    return min((one.stat().st_ctime for one in (output / CHECKPOINTS).glob("*")), default=0)


def delivery(history: list[Line], model_bytes: int) -> dict[str, float]:
    """The patches and pauses of all steps, as the first change the most weights."""
    shares = [line["patchBytes"] / model_bytes for line in history]
    # A replica skips a version if the next is ready first.
    pauses = [line["pauseSeconds"] for line in history if line["pauseSeconds"] is not None]
    result = {"medianPatchShare": median(shares), "largestPatchShare": max(shares)}
    if pauses:
        result |= {"medianPauseSeconds": median(pauses), "largestPauseSeconds": max(pauses)}
    return result | {"steps": len(history), "swaps": len(pauses)}


def checkpoint_cost(history: list[Line], stored: float) -> dict[str, float]:
    """The time that a checkpoint adds to the steps around it, and takes to reach the storage."""
    before, around = (
        sum(line["stepSeconds"] for line in history[steps])
        for steps in (BEFORE_CHECKPOINT, WITH_CHECKPOINT)
    )
    return {
        "checkpointAddedSeconds": around - before,
        "checkpointStoredSeconds": stored - history[CHECKPOINT_STEP - 1]["time"],
    }


def summarise(history: list[Line], timed: slice, readings: list[usage.Reading]) -> dict[str, float]:
    lines = history[timed]
    seconds = fmean(line["stepSeconds"] for line in lines)
    result = {
        "tokensPerSecond": fmean(line["tokens"] for line in lines) / seconds,
        "stepSeconds": seconds,
        "firstTimedStep": timed.start + 1,
        **usage.summary(readings, history[timed.start - 1]["time"], lines[-1]["time"]),
        "lastReward": lines[-1]["reward"],
    }
    for key in AVERAGED:
        if values := [line[key] for line in lines if line.get(key) is not None]:
            result[key] = fmean(values)
    if learnt := steps_to_learn(history):
        result[f"stepsToReward{LEARNT}"] = learnt
        result[f"tokensToReward{LEARNT}"] = sum(line["tokens"] for line in history[:learnt])
    return result


def show(title: str, figures: dict[str, float]) -> None:
    shown = (f"{key} {value:{'.0f' if value >= 1000 else '.4g'}}" for key, value in figures.items())
    print(f"{title}: {'  '.join(shown)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add(
        "--run",
        nargs="+",
        choices=["trl", "trl-async", *VARIANTS],
        default=["trl-async", "default"],
    )
    add("--steps", type=int, help="timed steps")
    add("--checkpoint", action="store_true", help="with full weights, go on through a checkpoint")
    add("--cache-gib", type=float, help="the size of vLLM's KV cache; by default the workload's")
    add("--engines", type=int, default=1, help="our replicas, which share the cache's size")
    add("--engine-arg", action="append", default=[], help="a further flag for our replicas")
    add("--trl-batch", type=int, help="the samples in a micro-batch of trl")
    add("--trl-concurrency", type=int, help="the most rollouts that trl-async runs at once")
    add("--trl-eager", action="store_true", help="do not compile the layers of TRL's model")
    add("--trl-engine-arg", action="append", default=[], help="a further flag for trl-async's vLLM")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "rljob-benchmarks"))
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    prepare(WORKLOADS[options.workload], options.folder / options.workload)
    first = None
    for variant in options.run:
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            result = measure(options, variant, Path(scratch))
        first = first or result
        result[f"speedOver:{options.run[0]}"] = result["tokensPerSecond"] / first["tokensPerSecond"]
        show(f"{options.workload} {variant}", result)
        if not math.isclose(result["tokens"], first["tokens"], rel_tol=0.2):
            raise SystemExit("These runs did not do the same work: compare their tokens.")


if __name__ == "__main__":
    main()
