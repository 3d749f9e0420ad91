"""Patches between versions of full weights, and the version that verifies a replica."""

import hashlib
import random
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rljob.learner.probes.prober import gap
from rljob.learner.weights import full_files
from rljob.models import patches
from rljob.models.patches import BadPatch, apply_patch, write_patch
from tests.learner.engine import engine_for
from tests.learner.helpers import (
    as_demonstration,
    full_spec,
    groups,
    needs_gpu,
    plain_logprobs,
    soak,
    start,
    tensors_of,
)

EDITS = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=60)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.binary(min_size=1, max_size=200), st.lists(EDITS, min_size=1, max_size=4))
def test_any_bytes_come_out_of_a_chain_of_patches_both_ways(tmp_path_factory, first, rounds):
    folder, versions = tmp_path_factory.mktemp("chain"), [first]
    for edits in rounds:
        content = bytearray(versions[-1])
        for place, value in edits:
            content[place % len(content)] = value
        versions.append(bytes(content))
    for number, content in enumerate(versions):
        (folder / f"v{number}").write_bytes(content)
    forwards = [(number, number + 1) for number in range(len(rounds))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "BLOCK_BYTES", 22)
        for old, new in forwards:
            write_patch(folder / f"v{old}", folder / f"v{new}", folder / f"patch{old}")
        held = folder / "v0"
        for turn, (old, new) in enumerate(forwards + [pair[::-1] for pair in forwards[::-1]]):
            file, target = folder / f"patch{min(old, new)}", folder / f"result{turn}"
            digest = apply_patch(held, file, held := target, backwards=new < old)
            assert held.read_bytes() == versions[new]
            assert digest == hashlib.sha256(versions[new]).hexdigest()


def test_a_damaged_patch_is_refused_or_gives_another_digest(tmp_path):
    rng, (old, new, patch, out) = random.Random(0), (tmp_path / name for name in "abcd")
    old.write_bytes(content := rng.randbytes(4000))
    new.write_bytes(bytes(byte ^ (rng.random() < 0.1) for byte in content))
    write_patch(old, new, patch)
    whole = patch.read_bytes()
    for damaged in b"", whole[: len(whole) // 2], b"no patch" * 50:
        patch.write_bytes(damaged)
        with pytest.raises(BadPatch):
            apply_patch(old, patch, out)
    patch.write_bytes(whole)
    assert apply_patch(new, patch, out) != apply_patch(old, patch, out)
    new.write_bytes(b"shorter")
    with pytest.raises(BadPatch, match="differ in length"):
        write_patch(old, new, patch)


def receive(held, weights, folder):
    """Bring a replica's shards up to date, and return how many bytes that took."""
    size, patch_to = 0, {patch.target: patch for patch in weights.patches}
    for number, file in enumerate(weights.files):
        digest, path = held.get(number, (None, None))
        target = folder / file.digest
        if digest != file.digest and (patch := patch_to.get(file.digest)):
            assert patch.source == digest
            assert apply_patch(path, patch.file.path, target) == file.digest
            size += patch.file.size
        elif digest != file.digest:
            size += shutil.copyfile(file.path, target).stat().st_size
        held[number] = file.digest, target
    for file in (*weights.files, *(patch.file for patch in weights.patches)):
        file.path.unlink()
    return size


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_patches_gives_the_trainers_weights_bit_for_bit(
    model_of, tmp_path, monkeypatch, seed
):
    """Steps of any size, idle steps and verifications, in any order."""
    rng = random.Random(seed)
    monkeypatch.setattr(full_files, "SHARD_BYTES", rng.choice([1 << 14, 1 << 17, 1 << 30]))
    spec = full_spec(model_of("qwen3"), dtype=("bfloat16", "float32")[seed % 2])
    learner, held, patched = start(spec), {}, 0
    (out := tmp_path / "trainer").mkdir()
    size = receive(held, learner.export(out, None), tmp_path)
    for step in range(1, 9):
        if rng.random() < 0.1:
            receive(held, learner.verification(out).model, tmp_path)
        learner.accumulate(groups(seed=step) if rng.random() < 0.8 else [])
        rate = {"learning_rate": 10 ** rng.uniform(-7, -2)}
        learner.update(spec.training.model_copy(update=rate), step, True)
        patched += 0 < receive(held, learner.export(out, None), tmp_path) < size
        found = tensors_of(path for _, path in held.values())
        for name, parameter in learner.forward.model.named_parameters():
            assert found.pop(name).view(torch.uint8).equal(parameter.detach().view(torch.uint8))
        assert not found
    assert patched >= 3
    assert len(list(out.iterdir())) == len(held)  # the learner keeps one version


def test_a_small_step_in_bfloat16_makes_a_small_patch(model_of, tmp_path):
    spec = full_spec(model_of("qwen3"), dtype="bfloat16", training={"learningRate": 1e-6})
    learner, held = start(spec), {}
    size = receive(held, learner.export(tmp_path, None), tmp_path)
    learner.accumulate([*map(as_demonstration, groups())])
    learner.update(spec.training, 1, True)
    assert 0 < receive(held, learner.export(tmp_path, None), tmp_path) < size / 10


@pytest.mark.usefixtures("own_group")
@pytest.mark.parametrize(
    ("dtype", "trainer"),
    [
        ("float32", {"gpus": 0}),
        ("bfloat16", {"gpus": 0}),
        pytest.param("bfloat16", {"gpus": 1, "shardModel": True}, marks=needs_gpu),
    ],
)
def test_a_swap_that_misses_any_kind_of_tensor_fails_verification(
    model_of, tmp_path, dtype, trainer
):
    folder = model_of("qwen3", tie_word_embeddings=False)
    learner = start(full_spec(folder, dtype=dtype, trainer=trainer))
    before = [file.digest for file in learner.export(tmp_path, None).files]
    probes = learner.verification(tmp_path)
    assert [file.digest for file in learner.export(tmp_path, None).files] == before

    noisy = tensors_of(file.path for file in probes.model.files)
    replica = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    base = {name: tensor.clone() for name, tensor in replica.state_dict().items()}

    @torch.no_grad()
    def scored(missed):
        replica.load_state_dict(noisy | {name: base[name] for name in missed})
        logprobs = plain_logprobs(replica, probes.base.tokens).tolist()
        return probes.base.model_copy(update={"logprobs": logprobs})

    assert gap(scored([]), probes.base) < probes.base.tolerance
    covered = []
    for probe in probes.without:
        covered += (names := [name for name in base if f".{name}".endswith(f".{probe.subject}")])
        assert gap(found := scored(names), probes.base) > probes.base.tolerance, probe.subject
        assert min(probes.without, key=lambda other: gap(found, other)) is probe
    assert sorted(covered) == sorted(base)


@pytest.mark.vllm
@pytest.mark.parametrize("gpus", [soak(0), pytest.param(1, marks=needs_gpu)])
def test_real_vllm_in_bfloat16_passes_only_with_a_whole_swap(model_of, tmp_path, gpus):
    # Other tests that free memory would upset vLLM's profiling.
    shared = {"gpuMemoryFraction": 0.02, "args": ["--kv-cache-memory-bytes=100000000"]}
    inference = {"gpus": gpus} | (shared if gpus else {})
    folder = model_of("qwen3", tie_word_embeddings=False)
    spec = full_spec(folder, dtype="bfloat16", gpus=gpus, inference=inference)
    with engine_for(spec) as engine:
        learner = start(spec)
        base = tensors_of(file.path for file in learner.export(tmp_path, None).files)
        probes = learner.verification(tmp_path)
        noisy = tensors_of(file.path for file in probes.model.files)
        engine.wait()
        for kind in (probe.subject for probe in probes.without):
            engine.swap(noisy | {n: base[n] for n in base if f".{n}".endswith(f".{kind}")})
            assert engine.gap(probes.base) > 1, kind
        engine.swap(noisy)
        assert engine.gap(probes.base) < 1
