"""The estimate of memory and disk, against what real tiny models take."""

import pytest
import torch
from transformers import AutoConfig

from rljob.cli.adapter import is_whole_model
from rljob.learner import unfinished
from rljob.learner.memory.estimate import Estimate
from rljob.learner.model.loading import decoder_layers, load_model
from rljob.learner.model.sharding import GATHERED_LAYERS, GRADIENT_LAYERS
from rljob.learner.weights.dry_run import try_model
from rljob.models import hub
from rljob.models.families import FAMILIES
from rljob.models.quantization import quantization_of
from rljob.store.room import Room
from tests.learner.helpers import make_spec, start
from tests.models import RECURRENT_FAMILIES, SHAPES, tiny_model
from tests.quantized import quantize

GIB = 2**30
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}


def estimate(spec):
    quantization = quantization_of(hub.read_config(spec.model, None))
    return Estimate(spec, try_model(spec, None, None), quantization, 0)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3", "qwen3_5"])
def test_weights_adapter_and_checkpoint_are_the_learners(tmp_path, family):
    model = tiny_model(tmp_path, family)
    spec = make_spec(model, dtype="bfloat16", lora={"rank": 32, "experts": family == "qwen3_moe"})
    found, learner = estimate(spec), start(spec, mode="alone")
    frozen = [w for w in learner.forward.model.parameters() if not w.requires_grad]
    assert found.trainer().weights == found.replica().weights == 2 * sum(w.numel() for w in frozen)
    master, served = learner.weights.master, learner.weights.served
    learner.optimizer.step(torch.ones_like(master), 1, spec.training, 0.1)
    moments = sum(t.nbytes for t in learner.optimizer.state().values() if t.ndim)
    assert found.trainer().trained == 2 * (master.nbytes + served.nbytes) + moments
    assert found.replica().updates == 4 * served.nbytes
    assert found.checkpoint == pytest.approx(
        sum(map(len, learner.policy.files(learner.state).values())), rel=0.05
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
async def test_full_weights_and_their_checkpoint_are_the_learners(tmp_path, family):
    model, folder = tiny_model(tmp_path / "model", family), tmp_path / "checkpoint"
    spec = make_spec(model, dtype="bfloat16", training={"weights": "Full"})
    needs, learner = estimate(spec).trainer(), start(spec, mode="alone")
    master = learner.weights.master
    assert needs.trained == 20 * len(master) and bool(needs.weights) == (family == "qwen3_vl")
    learner.optimizer.step(torch.ones_like(master), 1, spec.training, 0.1)
    learner.save(folder)
    await unfinished.wait(folder)
    assert is_whole_model(folder / "model")
    written = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))
    counted = Room.of(spec, None).checkpoint - 6 * needs.weights  # which counts a tower as trained
    assert written == pytest.approx(counted, rel=0.05)


def test_full_weights_take_twenty_bytes_each_and_are_shared_among_ranks(tmp_path):
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path)
    count, embeddings = 8_190_735_360, 151936 * 4096

    def of(gpus=1, **training):
        training |= {"weights": "Full"}
        return estimate(make_spec(tmp_path, dtype="bfloat16", gpus=gpus, training=training))

    one, four = of(), of(gpus=4)
    assert (one.trainer().weights, one.trainer().trained) == (0, 20 * count)
    assert of(loss={"klCoefficient": 0.1}).trainer().trained == 22 * count
    assert four.trainer().trained == 5 * count and four.recomputes and not one.recomputes
    whole = 8 * embeddings + (GATHERED_LAYERS + GRADIENT_LAYERS) * 2 * (count - 2 * embeddings) / 36
    assert four.trainer().weights == pytest.approx(whole, rel=1e-3)
    assert (one.replica().weights, one.replica().updates) == (2 * count, 2 * embeddings)


@pytest.mark.parametrize("form", ["fp8-block", "ct-w8a16", "ct-mxfp4a16"])
def test_a_replica_holds_quantised_weights_as_stored_and_the_trainer_plain(tmp_path, form):
    model = tiny_model(tmp_path / "model", hidden_size=128, intermediate_size=512)
    plain = quantize(model, form)
    found = estimate(make_spec(model))
    for folder, size in (model, found.replica().weights), (plain, found.trainer().weights):
        assert size == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.06)


@pytest.mark.parametrize("family", ["qwen3", "phi3", "gemma4", "gpt_oss", "qwen3_5_text"])
def test_the_kv_cache_is_what_transformers_keeps_of_a_sample(tmp_path, family):
    spec = make_spec(tiny_model(tmp_path, family), max_length=512)
    model = load_model(spec.model, None, torch.device("cpu"))
    cache = model(torch.ones(1, 512, dtype=torch.long), use_cache=True).past_key_values
    kept = [vars(x).get(k) for x in cache.layers for k in ("keys", "values", "recurrent_states")]
    kept = [t for one in kept for t in (one.values() if isinstance(one, dict) else [one])]
    size = sum(tensor.nbytes for tensor in kept if tensor is not None)
    assert estimate(spec).replica().sample == pytest.approx(size, rel=0.01)


def test_latent_attention_keeps_one_vector_a_token_on_every_gpu(tmp_path):
    spec = make_spec(tiny_model(tmp_path, "deepseek_v3"), max_length=100, inference={"gpus": 2})
    shape = SHAPES["deepseek_v3"]
    vector = 4 * (shape["kv_lora_rank"] + shape["qk_rope_head_dim"])
    assert estimate(spec).replica().sample == 100 * shape["num_hidden_layers"] * vector


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_activations_are_near_what_autograd_saves(tmp_path, family):
    model = tiny_model(tmp_path, family, num_hidden_layers=6, intermediate_size=256)
    spec = make_spec(model, max_length=256, training={"microBatchTokens": 256})
    model, saved = start(spec).forward.model, {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _ = model(torch.arange(256)[None], use_cache=False).logits.log_softmax(-1)
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    assert estimate(spec).trainer().activations == pytest.approx(sum(saved.values()), rel=0.25)


def test_qwen3_8b_is_near_its_measured_peak_and_shrinks_when_spread(tmp_path):
    AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path)
    settings = {"dtype": "bfloat16", "max_length": 8192, "lora": {"rank": 32}}
    whole = estimate(make_spec(tmp_path, **settings))
    trainer = whole.trainer()
    peak = trainer.weights + trainer.trained + trainer.recomputed
    assert peak == pytest.approx(25 * GIB, rel=0.1)  # docs/reference/performance.md

    spread = {"trainer": {"gpus": 4, "shardModel": True}, "inference": {"gpus": 16, "replicas": 2}}
    spec = make_spec(tmp_path, **settings, **spread)
    layer = decoder_layers(try_model(spec, None, None))[0]
    each = sum(w.nbytes for w in layer.parameters() if w.ndim > 1 and not w.requires_grad)
    assert estimate(spec).trainer().weights == trainer.weights - (36 - 9 - 4) * each
    replica = estimate(spec).replica()
    assert replica.weights == whole.replica().weights // 16
    assert replica.sample == whole.replica().sample // 8  # a KV head is not split
    assert replica.samples == whole.replica().samples // 2


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", "gpt_neox", "llama4_text"])
def test_every_family_has_an_estimate(tmp_path, family):
    if family in FAMILIES:
        tiny_model(tmp_path, family)
    else:
        AutoConfig.for_model(family).save_pretrained(tmp_path)
    found = estimate(make_spec(tmp_path))
    replica = dict(vars(found.replica()))
    assert (replica.pop("state") > 0) == (family in RECURRENT_FAMILIES)
    assert min(*vars(found.trainer()).values(), *replica.values()) > 0
