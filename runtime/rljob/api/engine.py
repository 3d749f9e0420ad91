"""How vLLM is started for a spec. The operator and `rljob run` share this."""

from rljob.api.spec import Spec

BASE_MODEL = "base"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
ENGINE_CONFIG = "engine.yaml"
"""In the adapter folder. The sidecar writes it once it knows the run's model commit."""

# Constant text: the user's values reach it only as arguments, which the shell does not interpret.
WAIT_THEN_EXEC = 'trap exit TERM; until [ -e "$0" ]; do sleep 0.2; done; exec "$@" --config "$0"'


def adapter_slots(spec: Spec) -> int:
    """Versions in flight, and one more. The floor lets small bounds change without a restart."""
    return max(spec.sync.max_staleness, 2) + 2


def engine_command(spec: Spec, *, vllm: str, folder: str, listen: list[str]) -> list[str]:
    """The whole command line. `folder` is shared with the sidecar; `listen` are address flags."""
    wait = ["sh", "-c", WAIT_THEN_EXEC, f"{folder}/{ENGINE_CONFIG}"]
    return [*wait, vllm, "serve", spec.model.name, *listen, *_flags(spec), *spec.inference.args]


def _flags(spec: Spec) -> list[str]:
    slots = adapter_slots(spec)
    flags = [
        f"--served-model-name={BASE_MODEL}",
        f"--dtype={spec.model.dtype}",
        f"--max-model-len={spec.model.max_length}",
        "--enable-scale-out",
        "--enable-lora",
        f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= spec.lora.rank)}",
        f"--max-loras={slots}",
        # Room for retired adapters too, so that a live one is never evicted and read again.
        f"--max-cpu-loras={2 * slots}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
    ]
    if spec.model.trust_remote_code:
        flags.append("--trust-remote-code")
    if spec.router_replay.enabled:
        flags.append("--enable-return-routed-experts")
    if spec.lora.experts:
        flags.append("--enable-mixed-moe-lora-format")
    if spec.inference.gpus:
        return [*flags, f"--gpu-memory-utilization={_gpu_memory_fraction(spec)}"]
    return [
        *flags,
        "--enforce-eager",
        "--gpu-memory-utilization=0.1",
        "--kv-cache-memory-bytes=500000000",
        "--max-num-batched-tokens=1024",
        f"--max-num-seqs={max(64, spec.rollout.samples_per_prompt)}",
        "--block-size=32",
    ]


def _gpu_memory_fraction(spec: Spec) -> float:
    default = round(0.4 / spec.inference.replicas, 3) if spec.shared_gpu else 0.9
    return spec.inference.gpu_memory_fraction or default


def engine_environment(spec: Spec) -> dict[str, str]:
    environment = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Else vLLM looks for its address by opening a socket towards a public DNS server.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if spec.inference.gpus:
        return environment
    return environment | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # replicas may share cores
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # saves a worker process
        "TORCH_COMPILE_DISABLE": "1",  # else the first request waits for a C++ compiler
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),  # reuse large temporaries
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    }
