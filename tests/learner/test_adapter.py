"""What is adapted, what the adapter starts from, and what cannot start."""

import json
import shutil

import fsspec
import pytest
import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from rljob.api.errors import JobError
from rljob.learner.weights.lora_files import serialise
from tests.learner.helpers import make_spec, plain_logprobs, start, trained
from tests.models import MOE_FAMILIES

TOKENS = [*range(40, 104)]


def refusal(spec, reason, **options):
    with pytest.raises(JobError) as raised:
        start(spec, **options)
    assert raised.value.reason == reason
    return raised.value.message


@pytest.mark.parametrize(
    ("family", "experts"),
    [("qwen3", False), ("gpt2", False), *((f, e) for f in MOE_FAMILIES for e in (False, True))],
)
def test_all_linear_spares_routers_and_head_and_plain_peft_loads_it(
    model_of, tmp_path, family, experts
):
    learner = trained(make_spec(model_of(family), lora={"experts": experts}))
    parts = {part for name in learner.adapter.shapes for part in name.split(".")}
    assert parts.isdisjoint({"gate", "router", "shared_expert_gate", "lm_head", "kv_b_proj"})
    assert ("experts" in parts) == experts
    learner.save(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(model_of(family))
    loaded = PeftModel.from_pretrained(base, tmp_path / "adapter")
    expected = plain_logprobs(loaded, TOKENS).tolist()
    assert learner.serialise(TOKENS).probe.logprobs == pytest.approx(expected, abs=1e-4)
    assert sum("lora_" in name for name in loaded.state_dict()) == len(learner.adapter.shapes)


def test_a_router_that_is_a_linear_module_is_spared_too(model_of):
    model = model_of("phimoe", num_local_experts=4)
    parts = {part for name in start(make_spec(model)).adapter.shapes for part in name.split(".")}
    assert "q_proj" in parts
    assert "router" not in parts


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        (["q_proj", "mlp.up_proj"], ["0.mlp.up_proj", "0.self_attn.q_proj", "1.self_attn.q_proj"]),
        (["layers.1.self_attn.v_proj"], ["1.self_attn.v_proj"]),
        (["down_proj"], ["0.mlp.down_proj"]),  # and not the experts' weight of that name
    ],
)
def test_only_the_named_modules_are_adapted(model_of, targets, modules):
    model = model_of("qwen3_moe", num_hidden_layers=2)
    names = start(make_spec(model, lora={"targetModules": targets})).adapter.shapes
    assert sorted({name.split("layers.")[1].split(".lora_")[0] for name in names}) == modules


@pytest.mark.parametrize("target", ["query", "proj", "gate", "lm_head", "embed_tokens", "experts"])
def test_a_target_that_matches_nothing_is_named_even_among_good_ones(model_of, target):
    spec = make_spec(model_of("qwen3_moe"), lora={"targetModules": ["q_proj", target]})
    message = refusal(spec, "InvalidLora")
    assert f"{target} matches no module" in message
    assert "k_proj" in message


def test_a_target_that_peft_drops_is_named(dense, monkeypatch):
    def forgetful(model, config, **options):
        config.target_modules.remove("mlp.up_proj")
        return get_peft_model(model, config, **options)

    monkeypatch.setattr("peft.get_peft_model", forgetful)
    assert "did not adapt model.layers.0.mlp.up_proj" in refusal(make_spec(dense), "InvalidLora")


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


@pytest.mark.parametrize("fault", ["use_rslora", "not finite", "cannot read", "No such file"])
def test_an_unusable_init_from_is_refused(dense, foreign, fault):
    config, weights = foreign[0] / "adapter_config.json", foreign[0] / "adapter_model.safetensors"
    if fault == "use_rslora":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    elif fault == "not finite":
        tensors = safetensors.torch.load(weights.read_bytes())
        safetensors.torch.save_file({name: t / 0 for name, t in tensors.items()}, weights)
    elif fault == "cannot read":
        weights.write_bytes(weights.read_bytes()[:-10])
    else:
        weights.unlink()
    assert fault in refusal(make_spec(dense, lora={"initFrom": str(foreign[0])}), "InvalidLora")


@pytest.mark.parametrize("fault", ["absent", "no weights", "cut short", "one weight missing"])
def test_a_model_that_cannot_be_loaded_whole_is_refused(dense, tmp_path, fault):
    folder = tmp_path / "model"
    weights = shutil.copytree(dense, folder) / "model.safetensors"
    if fault == "absent":
        shutil.rmtree(folder)
    elif fault == "no weights":
        weights.unlink()
    elif fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:-10])
    else:
        tensors = safetensors.torch.load(weights.read_bytes())
        del tensors["model.norm.weight"]
        safetensors.torch.save_file(tensors, weights)
    assert str(folder) in refusal(make_spec(folder), "InvalidModel")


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


def test_a_missing_gpu_is_named(dense, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "trainer.gpus" in refusal(make_spec(dense, gpus=1), "NoGPU")
