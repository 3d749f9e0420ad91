"""The GPU's fast paths against the plain ones."""

import math

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from rljob.core.learner import Learner
from rljob.core.processes.process import Process
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.local import LocalLauncher
from tests.learner.helpers import (
    assert_same,
    full_spec,
    gradient_of,
    groups,
    make_spec,
    picture_groups,
    start,
    trained,
    with_random_routing,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]
TRAINING = {"microBatchTokens": 1024}


def long_groups():
    """Several packs, in which some blocks of the mask are full, some partial and some empty."""
    return groups(count=3, size=4, prompt=300, completion=200)


@pytest.mark.parametrize(
    ("family", "config", "training"),
    [
        ("qwen3", {}, {}),
        ("llama", {}, {"gradientCheckpointing": True, "loss": {"klCoefficient": 0.1}}),
        ("gemma2", {"sliding_window": 200, "final_logit_softcapping": 3.0}, {}),
        ("gpt_oss", {}, {}),
        ("deepseek_v3", {}, {"gradientCheckpointing": True}),
    ],
)
def test_the_compiled_mode_gives_the_plain_gradient(model_of, family, config, training):
    lora = {"targetModules": ["q_a_proj", "o_proj"]} if family == "deepseek_v3" else {}
    spec = make_spec(model_of(family, **config), gpus=1, lora=lora, training=TRAINING | training)
    fast = trained(spec)
    gradient, _ = gradient_of(fast, long_groups())
    assert fast.forward.mode == "compiled"
    assert_same(gradient, gradient_of(trained(spec, mode="alone"), long_groups())[0], 2e-3)


@pytest.mark.parametrize("spec_of", [make_spec, full_spec], ids=["lora", "full"])
def test_entropy_in_bfloat16_is_the_plain_one(model_of, spec_of):
    """The reference is transformers' own model, on the CPU and in float32."""
    folder, data, temperature = model_of("qwen3", initializer_range=0.2), long_groups(), 0.7
    fast = start(spec_of(folder, dtype="bfloat16", gpus=1, rollout={"temperature": temperature}))
    _, metrics = gradient_of(fast, data)
    assert fast.forward.mode == "compiled"
    model, entropies = AutoModelForCausalLM.from_pretrained(folder), []
    for datum in data:
        logits = model(torch.from_numpy(datum.tokens)[None]).logits[0, :-1][datum.trained[1:]]
        entropies.append(torch.distributions.Categorical(logits=logits / temperature).entropy())
    expected = torch.cat(entropies).mean().item()
    assert expected < 0.7 * math.log(model.config.vocab_size)  # far from a uniform policy's
    assert metrics["entropy"] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("spec_of", [make_spec, full_spec], ids=["lora", "full"])
def test_measuring_the_mismatch_compiles_nothing_and_leaves_the_gradient_alone(dense, spec_of):
    learner = start(spec_of(dense, dtype="bfloat16", gpus=1))
    with torch._dynamo.config.patch(error_on_recompile=True):
        expected, before = gradient_of(learner, long_groups())
        for prompt in (11, 300):  # the narrowest pack, and a wider one
            fresh = groups(count=1, size=4, prompt=prompt, completion=48, seed=1)
            learner.measure(fresh)
            gradient, metrics = gradient_of(learner, long_groups())
            assert_same(gradient, expected, 1e-2)
            mismatch = gradient_of(learner, fresh)[1]["mismatchKL"]
            assert metrics == pytest.approx(before | {"samplerKL": mismatch})
    assert learner.forward.mode == "compiled"


def test_micro_batches_fit_the_memory_that_there_is_without_running_out(model_of, caplog):
    model = model_of("qwen3", num_hidden_layers=8, intermediate_size=4096)
    spec = make_spec(model, gpus=1, max_length=16384)
    data = groups(count=4, size=4, prompt=300, completion=2000) + groups(1, 1, prompt=12000)
    roomy = trained(spec)
    expected, _ = gradient_of(roomy, data)
    assert roomy.gradient.budget == 16384
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        tight = trained(spec)
        assert_same(gradient_of(tight, data)[0], expected, 2e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 4096 < tight.gradient.budget < 12000
    assert 0 < tight.gradient.activations.recomputed(12000) < 8
    assert "Out of memory" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_the_recurrent_kernels_give_the_plain_gradient(model_of, family):
    """The reference is on the CPU and in float32, one sequence at a time."""
    model, data = model_of(family), long_groups()
    if family == "qwen3_next":
        data = with_random_routing(data, layers=2)
    fast = trained(make_spec(model, dtype="bfloat16", gpus=1, training=TRAINING))
    gradient, _ = gradient_of(fast, data)
    assert fast.forward.status.to_dict() == {"mode": "Compiled"}
    plain = trained(make_spec(model, training={"microBatchTokens": 256}))
    assert_same(gradient.cpu(), gradient_of(plain, data)[0], 0.05)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3", {}),
        ("gemma4", {"head_dim": 256, "global_head_dim": 512}),
        ("qwen3_vl", {}),
        ("mistral3", {}),
    ],
)
def test_pictures_give_the_plain_gradient_when_compiled(model_of, family, config):
    dtype = "bfloat16" if config else "float32"  # such wide heads fit a GPU's kernels only so
    spec = make_spec(model_of(family, **config), dtype=dtype, gpus=1, training=TRAINING)
    fast, plain = trained(spec), trained(spec, mode="alone")
    data = [datum for datum, _ in picture_groups(fast)] + long_groups()[:2]
    gradient, _ = gradient_of(fast, data)
    assert fast.forward.status.to_dict() == {"mode": "Compiled"}
    assert_same(gradient, gradient_of(plain, data)[0], 0.05 if config else 2e-3)


def test_replay_and_expert_adapters_work_compiled_in_bfloat16(model_of):
    model = model_of("olmoe")
    settings = {"gpus": 1, "lora": {"experts": True}, "training": TRAINING}
    fast = trained(make_spec(model, dtype="bfloat16", **settings))
    data = with_random_routing(long_groups(), layers=2)
    gradient, _ = gradient_of(fast, data)
    assert fast.forward.mode == "compiled"
    exact, _ = gradient_of(trained(make_spec(model, **settings), mode="alone"), data)
    assert_same(gradient, exact, 0.1)


def test_the_fused_optimiser_moves_the_weights_as_the_plain_one_does(dense, tmp_path):
    moves = []
    for gpus in (0, 1):
        spec = make_spec(dense, gpus=gpus, training={"weightDecay": 0.1})
        learner = trained(spec, mode="packed")
        before = learner.weights.master.clone()
        for step in (1, 2):
            learner.accumulate(groups(seed=step))
            learner.update(spec.training, step, last=True)
            learner.save(tmp_path)
            learner.start(spec, None, tmp_path)
        moves.append((learner.weights.master - before).cpu())
    assert_same(*moves, 1e-2)


SHARDED = {"trainer": {"gpus": 1, "shardModel": True}}


@pytest.mark.usefixtures("own_group")
@pytest.mark.parametrize("family", ["qwen3", "olmoe"])
def test_a_sharded_model_gives_the_plain_gradient_and_probes(model_of, family):
    model, moe = model_of(family, tie_word_embeddings=True), family == "olmoe"
    training = {"loss": {"klCoefficient": 0.1}}
    settings = {"lora": {"experts": moe}, "training": training}
    sharded = trained(make_spec(model, **settings, **SHARDED))
    plain = trained(make_spec(model, gpus=1, **settings), mode="alone")
    data = with_random_routing(long_groups(), layers=2) if moe else long_groups()
    for part in (data[:8], data[8:]):
        assert_same(gradient_of(sharded, part)[0], gradient_of(plain, part)[0], 2e-3)
    assert sharded.forward.mode == "compiled"
    weights = list(sharded.forward.model.parameters())
    assert all(weight.is_cuda for weight in weights)
    assert any(isinstance(weight, DTensor) for weight in weights)
    for ours, theirs in zip(
        sharded.policy.probes.verification()[1], plain.policy.probes.verification()[1], strict=True
    ):
        assert ours.probe.logprobs == pytest.approx(theirs.probe.logprobs, abs=1e-3)


async def test_the_driver_trains_saves_and_resumes_over_nccl(dense, tmp_path):
    """On every GPU that there is, up to four: sharded, and then data parallel."""
    gpus = min(torch.cuda.device_count(), 4)
    plain = start(make_spec(dense), mode="alone")
    driver = await Process.start(Driver, LocalLauncher())
    try:
        for step, checkpoint in ((1, None), (2, tmp_path)):
            spec = make_spec(dense, trainer={"gpus": gpus, "shardModel": step == 1})
            await driver.call(Learner.start, spec, None, checkpoint)
            await driver.call(Learner.accumulate, long_groups())
            update = await driver.call(Learner.update, spec.training, step, True)
            await driver.call(Learner.save, tmp_path)
            plain.accumulate(long_groups())
            expected = plain.update(spec.training, step, True).metrics["gradNorm"]
            assert update.metrics["gradNorm"] == pytest.approx(expected, rel=1e-2)
            assert update.metrics["peakMemoryGiB"] > 0
    finally:
        await driver.close()
