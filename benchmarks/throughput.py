"""Runs `rljob run` and TRL one after the other on one GPU, and compares their steps.

python -m benchmarks.throughput reference
python -m benchmarks.throughput moe --run on-policy replay replay-experts
"""

import argparse
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks import usage
from benchmarks.workloads import WORKLOADS, prepare

ON_POLICY = {"sync": {"maxStaleness": 0}}
REPLAY = ON_POLICY | {"routerReplay": {"enabled": True}}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"sync": {"maxStaleness": 2}},
    "on-policy": ON_POLICY,
    "replay": REPLAY,
    "experts": ON_POLICY | {"lora": {"experts": True}},
    "replay-experts": REPLAY | {"lora": {"experts": True}},
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
MANY_ENDS = {"VLLM_MAX_STOP_TOKEN_IDS": "512"}
AVERAGED = ("tokens", "mismatchKL", "syncSeconds", "waitSeconds", "routingAgreement")
LEARNT = 0.9
SEQUENCES = 768


def engine_settings(cache_gib: float, sequences: int) -> dict[str, Any]:
    """Both systems get these."""
    compilation: dict[str, Any] = {
        "cudagraph_capture_sizes": [1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768]
    }
    if torch.__version__ < "2.12":  # vLLM's compiler fails there; CUDA graphs alone work
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {
        "compilation_config": compilation,
        "kv_cache_memory_bytes": int(cache_gib * 2**30),
        "max_num_batched_tokens": 8192,
        "max_num_seqs": sequences,
    }


def engine_flags(cache_gib: float, sequences: int = SEQUENCES) -> list[str]:
    settings = engine_settings(cache_gib, sequences).items()
    return [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in settings]


def rljob_command(options: argparse.Namespace, variant: str, steps: int, output: Path) -> list[str]:
    workload, folder = WORKLOADS[options.workload], options.folder / options.workload
    engines = options.engines
    flags = engine_flags(options.cache_gib / engines, options.sequences) + options.engine_arg
    share = options.memory_fraction / engines
    spec = {
        "model": {"name": str(folder / "model"), "maxLength": workload.max_length},
        "dataset": {"source": "rows.jsonl", "format": "Raw"},
        "rewards": [{"name": "even", "function": "rewards:even"}],
        "rollout": {
            "promptsPerStep": workload.prompts,
            "samplesPerPrompt": workload.samples,
            "maxTokens": workload.max_tokens,
        },
        "training": {"steps": steps, "learningRate": workload.learning_rate},
        "inference": {"replicas": engines, "args": flags, "gpuMemoryFraction": share},
        "sharedGPU": {"mode": "TimeSlicing"},
        "backoffLimit": 0,
    }
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": variant}}
    manifest = folder / f"{variant}.json"
    manifest.write_text(json.dumps(job | {"spec": spec | VARIANTS[variant]}))
    return [sys.executable, "-m", "rljob.cli", "run", str(manifest), f"--output={output}"]


def trl_command(options: argparse.Namespace, steps: int, output: Path) -> list[str]:
    share = {"gpu_memory_utilization": options.memory_fraction}
    engine = json.dumps(engine_settings(options.cache_gib, options.sequences) | share)
    batch = options.trl_batch or WORKLOADS[options.workload].trl_micro_batch
    arguments = options.workload, options.folder / options.workload, output, steps, batch, engine
    return [sys.executable, "-m", "benchmarks.trl_grpo", *map(str, arguments)]


def run(command: list[str], log: Path) -> list[usage.Reading]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": str(free.getsockname()[1])}
    with log.open("w") as file:
        environment = os.environ | OFFLINE | LOOPBACK | MANY_ENDS | port
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    readings = usage.watch(process)
    if process.returncode:
        raise SystemExit(f"{log} ends:\n{log.read_text()[-2000:]}")
    return readings


def measure(options: argparse.Namespace, variant: str) -> dict[str, float]:
    # The first batches are generated side by side, and over the last steps generation runs out.
    # Both would flatter us, so those steps are not timed.
    ahead = VARIANTS[variant]["sync"]["maxStaleness"] if variant in VARIANTS else 0
    warm_up, timed = 1 + ahead, options.steps or WORKLOADS[options.workload].steps
    steps = warm_up + timed + ahead
    output = options.folder / "runs" / f"{options.workload}-{variant}"
    shutil.rmtree(output, ignore_errors=True)
    output.parent.mkdir(exist_ok=True)
    if variant == "trl":
        command = trl_command(options, steps, output)
    else:
        command = rljob_command(options, variant, steps, output)
    readings = run(command, output.with_suffix(".log"))

    history = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    lines = history[warm_up : warm_up + timed]
    seconds = fmean(line["stepSeconds"] for line in lines)
    result = {
        "stepSeconds": seconds,
        "tokensPerSecond": fmean(line["tokens"] for line in lines) / seconds,
        **usage.summary(readings, history[warm_up - 1]["time"], lines[-1]["time"]),
        "lastReward": history[-1]["reward"],
    } | {key: fmean(line[key] for line in lines) for key in AVERAGED if key in lines[0]}
    if learnt := [step for step, line in enumerate(history, 1) if line["reward"] >= LEARNT]:
        result[f"stepsToReward{LEARNT}"] = learnt[0]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--run", nargs="*", choices=["trl", *VARIANTS], default=["trl", "default", "on-policy"])
    add("--steps", type=int, help="timed steps")
    add("--cache-gib", type=float, default=28, help="the size of vLLM's KV cache")
    add("--sequences", type=int, default=SEQUENCES, help="the most that an engine runs at once")
    add("--engines", type=int, default=1, help="our replicas, which share the cache's size")
    add("--engine-arg", action="append", default=[], help="a further flag for our replicas")
    add("--trl-batch", type=int, help="the samples in TRL's micro-batch")
    add("--memory-fraction", type=float, default=0.45, help="of the GPU, free when vLLM starts")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "rljob-benchmarks"))
    options = parser.parse_args()
    prepare(WORKLOADS[options.workload], options.folder / options.workload)
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}")
    first = None
    for variant in options.run:
        result = measure(options, variant)
        first = first or result
        result[f"speedOver:{options.run[0]}"] = first["stepSeconds"] / result["stepSeconds"]
        figures = "  ".join(f"{name} {value:.4g}" for name, value in result.items())
        print(f"{options.workload} {variant}: {figures}", flush=True)
        if not math.isclose(result["tokens"], first["tokens"], rel_tol=0.2):
            raise SystemExit("These runs did not do the same work: compare their tokens.")


if __name__ == "__main__":
    main()
