"""How vLLM is started, and how a model and a GPU's memory are divided."""

import os
import subprocess
from itertools import dropwhile, pairwise, takewhile

import pytest

from rljob.api.engine import (
    ENGINE_CONFIG,
    check_split,
    engine_command,
    engine_environment,
    trainer_memory_fraction,
)
from rljob.api.errors import JobError
from rljob.api.flags import Flags
from rljob.api.manifest import parse
from tests.api.samples import manifest

QWEN = {
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
}


def split(config, gpus):
    check_split(parse(manifest(inference={"gpus": gpus})).spec, config)


@pytest.mark.parametrize(
    ("config", "possible"),
    [
        (QWEN, [1, 2, 4]),
        ({"text_config": QWEN}, [1, 2, 4]),
        (QWEN | {"num_attention_heads": 32}, [1, 2, 4, 8, 16]),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, [1, 3, 6, 12]),
        ({"n_head": 12, "vocab_size": 50257}, [1, 2, 3, 4, 6, 12]),
        ({"n_head": 12, "linear_num_key_heads": 16}, [1, 2, 4]),
        ({"n_head": 12, "vocab_size": 32000}, [1, 2, 4]),
        ({"n_head": 8, "intermediate_size": 7, "moe_intermediate_size": 12}, [1, 2, 4]),
        ({"num_key_value_heads": None, "intermediate_size": [8, 16]}, range(1, 17)),
    ],
)
def test_which_numbers_of_gpus_split_a_model(config, possible):
    for gpus in range(17):
        if gpus in (0, *possible):
            split(config, gpus)
            continue
        with pytest.raises(JobError, match=f"Use one of {', '.join(map(str, possible))}, and"):
            split(config, gpus)


def test_the_refusal_names_what_does_not_divide():
    with pytest.raises(JobError, match="8 ways: its num_attention_heads is 28"):
        split(QWEN, 8)


@pytest.mark.parametrize("side", [{}, {"replicas": 3}, {"replicas": 2, "gpuMemoryFraction": 0.45}])
def test_the_shares_of_one_gpu_leave_a_little_free(side):
    spec = parse(manifest(sharedGPU={"mode": "DRA"}, inference=side)).spec
    command = engine_command(spec, vllm="vllm", folder="/a", listen=[])
    (each,) = (word.partition("=")[2] for word in command if "--gpu-memory-utilization" in word)
    total = float(each) * spec.inference.replicas + trainer_memory_fraction(spec)
    assert total == pytest.approx(0.95, abs=0.002)
    assert trainer_memory_fraction(parse(manifest(inference=side)).spec) is None


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_only_on_gpus_does_the_worker_get_a_process_of_its_own(gpus):
    spec = parse(manifest(inference={"gpus": gpus})).spec
    command = engine_command(spec, vllm="vllm", folder="/a", listen=[])
    assert ("--distributed-executor-backend=mp" in command) == bool(gpus)


@pytest.mark.parametrize("gpus", [0, 1])
def test_only_a_cpu_replica_is_kept_from_compiling_and_in_the_way_that_vllm_survives(gpus):
    environment = engine_environment(parse(manifest(inference={"gpus": gpus})).spec)
    assert environment.get("TORCHDYNAMO_DISABLE") == (None if gpus else "1")
    assert "TORCH_COMPILE_DISABLE" not in environment


def graph_sizes(**sections):
    command = engine_command(parse(manifest(**sections)).spec, vllm="vllm", folder="/a", listen=[])
    after = dropwhile(lambda word: word != "--cudagraph-capture-sizes", command)
    return [int(word) for word in takewhile(str.isdigit, list(after)[1:])]


@pytest.mark.parametrize(("prompts", "largest"), [(1, 512), (30, 768), (32, 768), (512, 1024)])
def test_cuda_graphs_cover_the_samples_in_flight(prompts, largest):
    sizes = graph_sizes(rollout={"promptsPerStep": prompts, "samplesPerPrompt": 8})
    assert (sizes[0], sizes[-1]) == (1, largest)
    assert all(0 < b - a <= min(a, 64) for a, b in pairwise(sizes))


@pytest.mark.parametrize(
    "args",
    [
        ["--max_cudagraph=64"],
        ["--max-num-seqs=8"],
        ["--performance-mode", "interactivity"],
        ["-cc", '{"cudagraph_capture_sizes": [1]}'],
        ["-cc.max_cudagraph_capture_size=64"],
    ],
)
def test_the_users_own_graph_sizes_are_left_alone(args):
    assert not graph_sizes(inference={"args": args})
    assert graph_sizes(inference={"args": ["-cc.cudagraph_mode=FULL_DECODE_ONLY"]})


@pytest.mark.parametrize(
    ("args", "size"),
    [
        (["--max-num-seqs=8"], 8),
        (["--max_num_seqs", "2k", "--other", "3"], 2000),
        (["--max-num-seqs=1", "--max-num-s", "2K"], 2048),
        (["--max-num-seqs=1.5g"], 1_500_000_000),
        (["--max-num-seqs=many"], None),
        (["--max-num-seqs"], None),
        (["--max-num-batched-tokens=8"], None),
    ],
)
def test_a_flags_size_is_read_as_vllm_reads_it(args, size):
    assert Flags("--max-num-seqs").size_in(args) == size


@pytest.mark.parametrize(
    ("inference", "variables", "tuned"),
    [
        ({}, {}, True),
        ({}, {"VLLM_BATCH_INVARIANT": "0"}, True),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, False),
        ({}, {"VLLM_TUNED_CONFIG_FOLDER": "/own"}, False),
        ({"args": ["--lora-split-k-reduction=kernel"]}, {}, False),
        ({"gpus": 0}, {}, False),
    ],
)
def test_our_lora_tiles_give_way_to_the_users_settings(tmp_path, inference, variables, tuned):
    (tmp_path / ENGINE_CONFIG).write_text("{}")
    (vllm := tmp_path / "vllm").write_text('#!/bin/sh\nprintf %s "$VLLM_TUNED_CONFIG_FOLDER"')
    vllm.chmod(0o755)
    spec = parse(manifest(inference=inference)).spec
    command = engine_command(spec, vllm=str(vllm), folder=str(tmp_path), listen=[])
    folder = subprocess.check_output(command, env={"PATH": os.defpath} | variables, text=True)
    assert folder == (str(tmp_path) if tuned else variables.get("VLLM_TUNED_CONFIG_FOLDER", ""))
