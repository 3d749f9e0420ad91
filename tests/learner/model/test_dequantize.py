"""Quantised checkpoints in the trainer, against their weights written out plainly."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file

from rljob.learner.model.dequantize import LazyTensor
from rljob.learner.model.loading import load_model
from rljob.learner.model.sharding import Shards
from tests.learner.helpers import assert_same, gradient_of, groups, make_spec, refusal, trained
from tests.models import tiny_model
from tests.quantized import FORMATS, edit_config, quantize, save

pytestmark = pytest.mark.usefixtures("own_group")
CPU = torch.device("cpu")
RAGGED = {"hidden_size": 160, "intermediate_size": 288}
"""More than one FP8 block each way, the last of them cut short."""
DOWN = "model.layers.0.mlp.down_proj.weight"
CASES = [
    *(("qwen3", form) for form in FORMATS if form not in ("mxfp4", "ct-fp8-static")),
    *(("qwen3_moe", form) for form in ("fp8-block", "ct-fp8-block", "ct-w4a16-asymmetric")),
    *((family, "fp8-block") for family in ("deepseek_v3", "qwen3_5_moe", "qwen3_vl_moe")),
    *(("gpt_oss", "mxfp4"), ("mixtral", "ct-w8a16")),
    *(("gemma3", "ct-w4a16"), ("mistral3", "fp8-mistral")),
]


def weights(folder, dtype="float32"):
    return load_model(make_spec(folder, dtype=dtype).model, None, CPU).state_dict()


@pytest.mark.parametrize(("family", "form"), CASES)
def test_the_weights_are_what_the_checkpoint_stands_for(tmp_path, family, form):
    model = tiny_model(tmp_path / "model", family, **RAGGED)
    before = weights(model)
    expected = weights(quantize(model, form))
    assert any(not torch.equal(before[name], expected[name]) for name in before)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


def test_in_bfloat16_the_scale_is_rounded_first_as_in_vllm(tmp_path):
    model = tiny_model(tmp_path / "model")
    quantize(model, "fp8-block")
    stored, found = load_file(model / "model.safetensors"), weights(model, "bfloat16")
    scale = stored[f"{DOWN}_scale_inv"].bfloat16().float()
    assert torch.equal(found[DOWN], (stored[DOWN].float() * scale).bfloat16())
    assert {weight.dtype for weight in found.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "form", "mlp"),
    [
        ("qwen3", "ct-fp8-static", "0.mlp"),
        ("mixtral", "fp8-tensor", "0.block_sparse_moe.experts.0"),
    ],
)
def test_matrices_that_vllm_joins_get_its_one_scale(tmp_path, family, form, mlp):
    model = tiny_model(tmp_path / "model", family)
    plain = weights(quantize(model, form))
    stored, found = load_file(model / "model.safetensors"), weights(model)
    halves = ("gate_proj", "up_proj") if family == "qwen3" else ("w1", "w3")
    largest = max(stored[f"model.layers.{mlp}.{half}.weight_scale"] for half in halves)

    def joined(tensors):
        if family == "mixtral":
            return tensors["model.layers.0.mlp.experts.gate_up_proj"][0]
        return torch.cat([tensors[f"model.layers.0.mlp.{half}.weight"] for half in halves])

    codes = joined(found) / largest
    torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())
    assert 0 < (joined(found) - joined(plain)).norm() < 0.04 * joined(plain).norm()


def test_a_text_config_may_declare_it(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_vl")
    expected = weights(quantize(model, "ct-w4a16"))
    config = json.loads((model / "config.json").read_text())
    inner = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_config(model, text_config=inner, quantization_config=None)
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


def test_each_module_gets_the_scheme_that_names_it(tmp_path):
    model, other = tiny_model(tmp_path / "model"), tiny_model(tmp_path / "other")
    expected, eight_bits = weights(quantize(model, "ct-w4a16")), quantize(other, "ct-w8a16")
    expected[DOWN] = weights(eight_bits)[DOWN]
    theirs = {k: v for k, v in load_file(other / "model.safetensors").items() if DOWN in k}
    save(load_file(model / "model.safetensors") | theirs, model)
    named = FORMATS["ct-w8a16"][0]["config_groups"]["group_0"] | {"targets": [r"re:.*0\.mlp\.down"]}
    settings = FORMATS["ct-w4a16"][0]
    both = settings["config_groups"] | {"group_1": named}
    edit_config(model, quantization_config=settings | {"config_groups": both})
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


FAULTS = {
    "no scale": ("fp8-block", {f"{DOWN}_scale_inv": None}),
    "too many scales": ("fp8-block", {f"{DOWN}_scale_inv": torch.ones(2, 4)}),
    "two scales": ("fp8-block", {f"{DOWN}_scale": torch.ones(1)}),
    "scale of a plain weight": ("fp8-block", {DOWN: torch.ones(64, 128)}),
    "integers": ("fp8-block", {DOWN: torch.ones(64, 128, dtype=torch.int8)}),
    "no zero point": ("ct-w4a16-asymmetric", {f"{DOWN}_zero_point": None}),
    "undeclared zero point": ("ct-w4a16", {f"{DOWN}_zero_point": torch.ones(8, 4).int()}),
    "reordered groups": ("ct-w4a16", {f"{DOWN}_g_idx": torch.zeros(128).int()}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_scale_is_never_dropped_or_made_up(tmp_path, fault):
    model, (form, changes) = tiny_model(tmp_path / "model"), FAULTS[fault]
    quantize(model, form)
    tensors = load_file(model / "model.safetensors") | changes
    save({name: tensor for name, tensor in tensors.items() if tensor is not None}, model)
    assert DOWN in refusal(make_spec(model), "InvalidModel")


def test_scales_that_the_config_does_not_declare_are_refused(tmp_path):
    model = tiny_model(tmp_path / "model")
    quantize(model, "fp8-tensor")
    edit_config(model, quantization_config=None)
    assert "weight_scale, which no quantization_config" in refusal(make_spec(model), "InvalidModel")


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen3_moe", "fp8-block"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_vl_moe", "fp8-block"),
        ("qwen3_moe", "ct-w4a16"),
    ],
)
def test_the_gradient_is_that_of_the_plain_weights(tmp_path, family, form, sharded):
    model = tiny_model(tmp_path / "model", family)
    plain, lora = quantize(model, form), {"experts": True}
    spec = make_spec(model, lora=lora, trainer={"gpus": 0, "shardModel": sharded})
    learner = trained(spec, mode="alone")
    expected, _ = gradient_of(trained(make_spec(plain, lora=lora), mode="alone"), groups())
    assert_same(gradient_of(learner, groups())[0], expected, 1e-5)
    assert learner.weights.config["base_model_name_or_path"] == str(model)


def test_a_sharded_rank_never_holds_many_dequantised_matrices(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", num_hidden_layers=8)
    quantize(model, "ct-w4a16")
    read, storages, held = LazyTensor.__getitem__, [], []

    def watched(self, index):
        if (tensor := read(self, index)).ndim > 1:
            storages.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(storage() is not None for storage in storages))
        return tensor

    monkeypatch.setattr(LazyTensor, "__getitem__", watched)
    Shards().load(make_spec(model).model, None, CPU)
    assert len(held) == 8 * 7 + 2
    assert 2 < max(held) <= 4  # embeddings and head stay whole


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_vl_moe"])
def test_experts_that_were_quantised_one_by_one_are_joined(tmp_path, family):
    model = tiny_model(tmp_path / "model", family)
    before, apart = weights(model), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        layer, _, kind = name.rpartition(".")
        if not layer.endswith(".experts"):
            apart[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(before[name]):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                apart[f"{layer}.{index}.{part}.weight"] = matrix
    save(apart, model)
    quantize(model, "ct-w8a16")
    found = weights(model)
    for name in (name for name in before if ".experts." in name):
        assert 0 < (found[name] - before[name]).norm() < 0.02 * before[name].norm()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_decay_rates_are_not_rounded_to_bfloat16(tmp_path, family):
    model = tiny_model(tmp_path / "model", family)
    exact, rounded = weights(model), weights(model, "bfloat16")
    (name,) = (name for name, tensor in rounded.items() if tensor.dtype == torch.float32)
    assert name.endswith("A_log")
    assert torch.equal(rounded[name], exact[name])
