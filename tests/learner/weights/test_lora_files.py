"""Adapters in PEFT's format: writing them, and starting from them."""

import json

import fsspec
import pytest
import safetensors.torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rljob.learner.weights.lora_files import serialise
from tests.learner.helpers import make_spec, plain_logprobs, refusal, start, trained

TOKENS = [*range(40, 104)]


@pytest.fixture
def foreign(dense, tmp_path):
    """An adapter that PEFT wrote, and its logprobs."""
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(dense), config)
    model.save_pretrained(tmp_path / "foreign")
    return tmp_path / "foreign", plain_logprobs(model, TOKENS).tolist()


@pytest.mark.parametrize("remote", [False, True])
def test_init_from_continues_a_peft_adapter(dense, foreign, remote):
    location, logprobs = foreign
    if remote:
        fsspec.filesystem("memory").put(str(location), "/init", recursive=True)
    spec = make_spec(dense, lora={"initFrom": "memory://init/" if remote else str(location)})
    assert start(spec).serialise(TOKENS).probe.logprobs == pytest.approx(logprobs, abs=1e-4)


def test_mixtrals_experts_are_read_by_pefts_name_and_written_by_vllms(model_of, tmp_path):
    weights = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=["q_proj"],
        target_parameters=weights,
        init_lora_weights=False,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_of("mixtral")), config)
    model.save_pretrained(tmp_path)
    lora = {"experts": True, "targetModules": ["q_proj"], "initFrom": str(tmp_path)}
    learner = start(make_spec(model_of("mixtral"), lora=lora))
    export = learner.serialise(TOKENS)
    assert export.probe.logprobs == pytest.approx(plain_logprobs(model, TOKENS).tolist(), abs=1e-4)
    for one in (export, *learner.probes.verification()[1]):
        names = safetensors.torch.load(one.weights)
        assert {name.split(".")[5] for name in names} <= {"self_attn", "block_sparse_moe"}


def test_a_checkpoint_needs_its_init_from_no_more(dense, tmp_path):
    learner = trained(make_spec(dense))
    learner.save(tmp_path)
    resumed = start(make_spec(dense, lora={"initFrom": "/gone"}), checkpoint=tmp_path)
    assert resumed.serialise(None) == learner.serialise(None)


@pytest.mark.parametrize(
    ("lora", "config", "words"),
    [
        ({"rank": 8}, {}, "has rank 4, but lora.rank is 8"),
        ({"alpha": 16}, {}, "has alpha 8, but lora.alpha is 16"),
        ({"targetModules": ["q_proj"]}, {}, "has model.layers.0.mlp.down_proj"),
        ({}, {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({}, {"intermediate_size": 64}, "another model: model.layers.0.mlp.down_proj"),
    ],
)
def test_another_shape_is_refused_by_name(model_of, foreign, lora, config, words):
    model = model_of("qwen3", **config)
    message = refusal(make_spec(model, lora=lora | {"initFrom": str(foreign[0])}), "InvalidLora")
    assert message.startswith("lora.initFrom")
    assert words in message


def test_a_checkpoint_of_another_shape_is_refused_by_name(dense, tmp_path):
    start(make_spec(dense)).save(tmp_path)
    spec = make_spec(dense, lora={"rank": 2})
    assert "lora.rank is 2" in refusal(spec, "InvalidCheckpoint", checkpoint=tmp_path)


@pytest.mark.parametrize("fault", ["use_rslora", "not finite", "cannot be read", "No such file"])
def test_an_unusable_init_from_is_refused(dense, foreign, fault):
    config, weights = foreign[0] / "adapter_config.json", foreign[0] / "adapter_model.safetensors"
    if fault == "use_rslora":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    elif fault == "not finite":
        tensors = safetensors.torch.load(weights.read_bytes())
        safetensors.torch.save_file({name: t / 0 for name, t in tensors.items()}, weights)
    elif fault == "cannot be read":
        weights.write_bytes(weights.read_bytes()[:-10])
    else:
        weights.unlink()
    assert fault in refusal(make_spec(dense, lora={"initFrom": str(foreign[0])}), "InvalidLora")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_export_is_the_file_that_safetensors_would_write(model_of, dtype):
    """With more than ten layers, the order of names is not that of the layers."""
    learner = start(make_spec(model_of(num_hidden_layers=11), dtype=dtype))
    adapter, exports, files = learner.adapter, [], []
    for _ in range(2):
        adapter.served.normal_()
        exports.append(learner.serialise(None).weights)
        files.append(serialise(adapter.split(adapter.served)))
    assert exports == files
