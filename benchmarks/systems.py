"""The commands that `benchmarks.throughput` compares.

Every vLLM gets the same KV cache and the same workarounds for the host. RLJob configures the rest
by itself. TRL leaves that to its user, so its vLLM is fitted to the job here.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import WORKLOADS
from rljob.local.replica import find_vllm

STALENESS = 2
"""Our default, which TRL's asynchronous trainer gets too."""
ON_POLICY = {"sync": {"maxStaleness": 0}}
REPLAY = ON_POLICY | {"routerReplay": {"enabled": True}}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {"sync": {"maxStaleness": STALENESS}},
    "on-policy": ON_POLICY,
    "replay": REPLAY,
    "experts": ON_POLICY | {"lora": {"experts": True}},
    "replay-experts": REPLAY | {"lora": {"experts": True}},
}


def engine_settings(cache_gib: float) -> dict[str, Any]:
    """Both systems get these."""
    settings: dict[str, Any] = {"kv_cache_memory_bytes": int(cache_gib * 2**30)}
    if torch.__version__ < "2.12":  # vLLM's compiler fails there; CUDA graphs alone work
        settings["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return settings


def engine_flags(cache_gib: float) -> list[str]:
    return _flags(engine_settings(cache_gib))


def rljob_command(options: argparse.Namespace, variant: str, steps: int, output: Path) -> list[str]:
    workload, folder = WORKLOADS[options.workload], options.folder / options.workload
    flags = engine_flags(_cache_gib(options) / options.engines) + options.engine_arg
    spec = {
        "model": {"name": str(folder / "model"), "maxLength": workload.max_length},
        "dataset": {"source": "rows.jsonl", "format": "Raw"},
        "rewards": [{"name": "even", "function": "rewards:even"}],
        "rollout": {
            "promptsPerStep": workload.prompts,
            "samplesPerPrompt": workload.samples,
            "maxTokens": workload.max_tokens,
        },
        "training": {
            "steps": steps,
            "learningRate": workload.learning_rate,
            "weights": "Full" if workload.full_weights else "LoRA",
        },
        "inference": {"replicas": options.engines, "args": flags},
        "sharedGPU": {"mode": "TimeSlicing"},
        "backoffLimit": 0,
    }
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": variant}}
    manifest = folder / f"{variant}.json"
    manifest.write_text(json.dumps(job | {"spec": spec | VARIANTS[variant]}))
    return [sys.executable, "-m", "rljob.cli", "run", str(manifest), f"--output={output}"]


def trl_command(options: argparse.Namespace, steps: int, output: Path) -> list[str]:
    workload = WORKLOADS[options.workload]
    engine = json.dumps(_trl_engine(options, workload.prompts * workload.samples))
    return [
        *(sys.executable, "-m", "benchmarks.trl_grpo", options.workload),
        *(f"--folder={options.folder / options.workload}", f"--output={output}"),
        *(f"--steps={steps}", f"--batch={options.trl_batch or workload.trl_micro_batch}"),
        f"--engine={engine}",
        *(["--eager"] if options.trl_eager else []),
    ]


def trl_async_command(
    options: argparse.Namespace, steps: int, output: Path, port: int
) -> list[str]:
    return [
        *(sys.executable, "-m", "benchmarks.trl_async", options.workload),
        *(f"--folder={options.folder / options.workload}", f"--output={output}"),
        *(f"--steps={steps}", f"--staleness={STALENESS}"),
        *(f"--concurrency={_trl_concurrency(options)}", f"--url=http://127.0.0.1:{port}"),
        *(["--eager"] if options.trl_eager else []),
    ]


def trl_server_command(options: argparse.Namespace, port: int) -> list[str]:
    workload = WORKLOADS[options.workload]
    slots = STALENESS + 2  # the fewest that TRL accepts
    # TRL deletes old adapters' files, and vLLM dies if it must read one of them again.
    lora = {"max_lora_rank": 32, "max_loras": slots, "max_cpu_loras": 2 * slots}
    ipc = {"weight_transfer_config": {"backend": "ipc"}}
    return [
        *(find_vllm(), "serve", str(options.folder / options.workload / "model")),
        *("--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"),
        f"--max-model-len={workload.max_length}",
        "--skip-tokenizer-init",  # TRL sends and reads token ids, so this saves detokenising
        *(_flags(ipc) if workload.full_weights else ["--enable-lora", *_flags(lora)]),
        *_flags(_trl_engine(options, _trl_concurrency(options))),
        *options.trl_engine_arg,
    ]


def trl_server_environment(options: argparse.Namespace) -> dict[str, str]:
    """CUDA IPC handles travel pickled, so with full weights any local user can run code in it."""
    full = WORKLOADS[options.workload].full_weights
    updates = "VLLM_ALLOW_INSECURE_SERIALIZATION" if full else "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    return {"VLLM_SERVER_DEV_MODE": "1", updates: "1"}


def _trl_concurrency(options: argparse.Namespace) -> int:
    """By default as many samples as we have in flight, which is more than TRL ever starts."""
    workload = WORKLOADS[options.workload]
    return options.trl_concurrency or (STALENESS + 1) * workload.prompts * workload.samples


def _trl_engine(options: argparse.Namespace, sequences: int) -> dict[str, Any]:
    settings = engine_settings(_cache_gib(options))
    sizes = {1, 2, 4, 8, 24, *range(16, 256, 16), *range(256, sequences, 32), sequences}
    graphs = {"cudagraph_capture_sizes": sorted(size for size in sizes if size <= sequences)}
    return settings | {
        "compilation_config": settings.get("compilation_config", {}) | graphs,
        "max_num_batched_tokens": 8192,
        "max_num_seqs": sequences,
        # With the cache's size given, this is only how much must be free when vLLM starts.
        "gpu_memory_utilization": 0.1,
    }


def _cache_gib(options: argparse.Namespace) -> float:
    return options.cache_gib or WORKLOADS[options.workload].cache_gib


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in settings.items()]
