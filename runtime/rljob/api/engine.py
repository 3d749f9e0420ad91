"""How vLLM is started for a spec. The operator and `rljob run` share this."""

import json
from typing import Any

from rljob.api.errors import JobError
from rljob.api.flags import Flags
from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.api.teacher import Teacher

BASE_MODEL, POLICY_MODEL = "base", "policy"
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
LINEAR_MODULES = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "out_proj"),
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "c_attn", "query_key_value", "dense"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj", "c_fc", "c_proj", "fc1", "fc2"),
    *("dense_h_to_4h", "dense_4h_to_h", "in_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz"),
    *("in_proj_a", "in_proj_b", "in_proj_ba", "w1", "w2", "w3", "input_linear", "output_linear"),
    *("per_layer_input_gate", "per_layer_projection"),
)
"""What `all-linear` means to vLLM. Verification names any module of a model that is missing."""
ENGINE_CONFIG = "engine.yaml"
"""vLLM's config file, which the sidecar puts in the adapter folder once it knows the commit."""
SHARED_FRACTION = 0.4
"""The least that the replicas get together, by default, of a GPU shared with the trainer."""
USABLE_FRACTION = 0.95
"""What the trainer and the replicas divide of such a GPU. The rest is for their CUDA contexts."""
OWN_GRAPHS = Flags("--cudagraph-capture-sizes --max-cudagraph-capture-size --performance-mode")
SEQUENCES = Flags("--max-num-seqs")
TEACHER_FRACTION = 0.85
"""A teacher's share of its GPUs. Prompt logprobs take the logits of 1,024 tokens at a time, up to
2 GiB with their copies, which vLLM may not count when it sizes its cache."""
SMALL_GRAPHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224)

# Constant text: the user's values reach it only as arguments, which the shell does not interpret.
WAIT_THEN_EXEC = 'trap exit TERM; until [ -e "$0" ]; do sleep 0.2; done; exec "$@" --config "$0"'
# The sidecar's tile sizes for LoRA lie beside that file. They would undo vLLM's batch invariance.
TUNED_KERNELS = (
    '[ "${VLLM_BATCH_INVARIANT:-0}" = 0 ] && '
    'export VLLM_TUNED_CONFIG_FOLDER="${VLLM_TUNED_CONFIG_FOLDER-${0%/*}}"; '
)
OWN_REDUCTION = Flags("--lora-split-k-reduction")


def adapter_slots(spec: Spec) -> int:
    """Versions in flight, and one more. The floor lets small bounds change without a restart."""
    return max(spec.sync.max_staleness, 2) + 2


def samples_in_flight(spec: Spec) -> int:
    """The most training samples in flight, at any staleness that needs no new replicas."""
    batch = spec.rollout.prompts_per_step * spec.rollout.samples_per_prompt
    return batch * (adapter_slots(spec) - 1)


def engine_command(spec: Spec, *, vllm: str, folder: str, listen: list[str]) -> list[str]:
    """The whole command line. `folder` is shared with the sidecar; `listen` are address flags."""
    lora = not spec.training.full_weights
    tuned = lora and spec.inference.gpus and not OWN_REDUCTION.found_in(spec.inference.args)
    script = TUNED_KERNELS + WAIT_THEN_EXEC if tuned else WAIT_THEN_EXEC
    wait = ["sh", "-c", script, f"{folder}/{ENGINE_CONFIG}"]
    return [*wait, vllm, "serve", spec.model.name, *listen, *engine_flags(spec)]


def engine_flags(spec: Spec) -> list[str]:
    """Our flags, and then the user's, which win."""
    return [*_flags(spec), *spec.inference.args]


def _flags(spec: Spec) -> list[str]:
    full = spec.training.full_weights
    # vLLM takes requests for either name, and answers with the first.
    names = ["--served-model-name", POLICY_MODEL, BASE_MODEL]
    flags = [
        *(names if full else [f"--served-model-name={BASE_MODEL}"]),
        *_model_flags(spec),
        "--enable-scale-out",
        *([] if full else _lora_flags(spec)),
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
        "--scheduling-policy=priority",  # the oldest batch first, which the learner waits for
    ]
    if spec.model.trust_remote_code:
        flags.append("--trust-remote-code")
    if spec.model.processor_args:
        flags.append(f"--mm-processor-kwargs={json.dumps(spec.model.processor_args)}")
    if spec.router_replay.enabled:
        flags.append("--enable-return-routed-experts")
    if spec.lora.experts and not full:
        flags.append("--enable-mixed-moe-lora-format")
    if spec.inference.gpus > 1:
        flags.append(f"--tensor-parallel-size={spec.inference.gpus}")
    if spec.inference.gpus:
        return [
            *flags,
            *_graph_flags(spec),
            f"--gpu-memory-utilization={_gpu_memory_fraction(spec)}",
            # A small model waits for vLLM's Python. This gives scheduler and worker a core each.
            "--distributed-executor-backend=mp",
        ]
    # Replay takes another model runner, and a prefix cache, which for recurrent layers needs
    # prompts to be split.
    return [*flags, *_cpu_flags(spec, splits_prompts=spec.router_replay.enabled)]


def _lora_flags(spec: Spec) -> list[str]:
    slots = adapter_slots(spec)
    return [
        "--enable-lora",
        "--lora-target-modules",
        *adapted_modules(spec),
        f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= spec.lora.rank)}",
        f"--max-loras={slots}",
        # Room for retired adapters too, so that a live one is never evicted and read again.
        f"--max-cpu-loras={2 * slots}",
    ]


def teacher_command(spec: Spec, teacher: Teacher, *, vllm: str, listen: list[str]) -> list[str]:
    """The command line of a teacher, which only scores prompts. The user's flags win."""
    flags = [
        f"--served-model-name={teacher.model}",
        f"--revision={teacher.revision}",
        *_model_flags(spec),
        "--language-model-only",
        "--no-enable-prefix-caching",  # a request for prompt logprobs never reads that cache
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
    ]
    if teacher.gpus > 1:
        flags.append(f"--tensor-parallel-size={teacher.gpus}")
    if teacher.gpus:  # CUDA graphs are slow to capture, and speed up decoding, which it never does
        flags += ["--enforce-eager", f"--gpu-memory-utilization={TEACHER_FRACTION}"]
    else:
        flags += _cpu_flags(spec)
    return [vllm, "serve", str(teacher.model), *listen, *flags, *teacher.args]


def _model_flags(spec: Spec) -> list[str]:
    return [
        f"--dtype={spec.model.dtype}",
        f"--max-model-len={spec.model.max_length}",
        # The trainer's files. From a Mistral repository vLLM would fetch a copy in another format.
        *("--config-format=hf", "--load-format=hf", "--tokenizer-mode=hf"),
    ]


def _cpu_flags(spec: Spec, *, splits_prompts: bool = False) -> list[str]:
    return [
        "--enforce-eager",
        "--gpu-memory-utilization=0.1",
        "--kv-cache-memory-bytes=500000000",
        # On a CPU, vLLM dies when it splits the prompt of a request that has a seed.
        *([] if splits_prompts else ["--no-enable-chunked-prefill"]),
        f"--max-num-batched-tokens={max(1024, spec.model.max_length)}",
        f"--max-num-seqs={max(64, spec.rollout.samples_per_prompt)}",
        "--block-size=32",
    ]


def _graph_flags(spec: Spec) -> list[str]:
    """The batch sizes that get CUDA graphs. vLLM's own are slow to capture, and stop at 512."""
    args = spec.inference.args
    if OWN_GRAPHS.found_in(args) or any("capture" in arg for arg in args):  # also in its JSON
        return []  # vLLM refuses two such settings
    if SEQUENCES.found_in(args):
        return []  # its own sizes follow that
    most = min(max(samples_in_flight(spec), 512), 1024)
    return ["--cudagraph-capture-sizes", *map(str, (*SMALL_GRAPHS, *range(256, most + 64, 64)))]


def adapted_modules(spec: Spec) -> list[str]:
    """The modules for vLLM to wrap: not, as by default, the head. We never train it, and its
    wrapper slows every token, and breaks when a request for prompt logprobs shares a batch."""
    names = {target.rpartition(".")[2] for target in spec.lora.target_modules}
    if "all-linear" in names:
        names = names - {"all-linear"} | set(LINEAR_MODULES)
    return sorted(names | {"experts"} if spec.lora.experts else names)


def _gpu_memory_fraction(spec: Spec) -> float:
    default = round(SHARED_FRACTION / spec.inference.replicas, 3) if spec.shared_gpu else 0.9
    return spec.inference.gpu_memory_fraction or default


def trainer_memory_fraction(spec: Spec) -> float | None:
    """What the trainer may take of a shared GPU, unless it works a split out from the model."""
    if not spec.shared_gpu:
        return None
    each = spec.inference.gpu_memory_fraction
    engines = each * spec.inference.replicas if each else SHARED_FRACTION
    return round(max(USABLE_FRACTION - engines, 0.05), 3)


def check_split(spec: Spec, config: dict[str, Any]) -> None:
    """Raise a JobError if vLLM cannot split this `config.json`'s model over `inference.gpus`."""
    gpus, text = spec.inference.gpus, config.get("text_config") or config
    if gpus > 1 and (obstacle := _indivisible(text, gpus)):
        possible = [str(count) for count in range(1, 17) if not _indivisible(text, count)]
        raise JobError(
            Reason.INVALID_MODEL,
            f"inference.gpus is {gpus}, but {spec.model.name} cannot be split {gpus} ways: "
            f"{obstacle}. Use one of {', '.join(possible)}, and more inference.replicas.",
        )


def _indivisible(config: dict[str, Any], ways: int) -> str | None:
    # A mixture's intermediate_size is only of its dense layers, and it may have none.
    width = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    recurrent = "linear_num_key_heads", "linear_num_value_heads"
    heads = "num_attention_heads", "n_head", "num_key_value_heads", *recurrent
    for key in (*heads, width, "vocab_size"):
        size = config.get(key)
        if not isinstance(size, int) or size < 1:
            continue
        padded = size + -size % 64 if key == "vocab_size" else size
        copied = key == "num_key_value_heads" and ways % size == 0
        if padded % ways and not copied:
            return f"its {key} is {size}"
    return None


def engine_environment(spec: Spec) -> dict[str, str]:
    full = spec.training.full_weights
    environment = {
        "VLLM_SERVER_DEV_MODE" if full else "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_STOP_STRINGS": "32",  # the job's, and an agent's
        **vllm_environment(spec.inference.gpus),
    }
    if spec.inference.gpus == 1 and not full:
        return environment | {"VLLM_LORA_ENABLE_DUAL_STREAM": "1"}  # beside the base's product
    return environment


def vllm_environment(gpus: int) -> dict[str, str]:
    """The variables of any vLLM that a job starts, and all those of a teacher."""
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Else vLLM looks for its address by opening a socket towards a public DNS server.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if gpus > 1:
        return environment | {"NCCL_SOCKET_IFNAME": "lo"}  # its ranks have no password
    if gpus:
        return environment
    return environment | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # replicas may share cores
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # saves a worker process
        # Else the first request waits for a C++ compiler. With TORCH_COMPILE_DISABLE in its place,
        # vLLM's model runner for CPUs without Triton raises when it samples.
        "TORCHDYNAMO_DISABLE": "1",
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),  # reuse large temporaries
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    }
