"""Adapters in PEFT's format: writing them, and starting from them."""

import dataclasses
import json
import shutil

import fsspec
import pytest
import safetensors.torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from rljob.learner.weights.lora_files import serialise
from rljob.learner.weights.peft_config import HARMLESS
from tests.learner.helpers import groups, make_spec, plain_logprobs, refusal, start, trained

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
    assert start(spec).policy.serialise(TOKENS).probe.logprobs == pytest.approx(logprobs, abs=1e-4)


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
    export = learner.policy.serialise(TOKENS)
    assert export.probe.logprobs == pytest.approx(plain_logprobs(model, TOKENS).tolist(), abs=1e-4)
    for one in (export, *learner.policy.probes.verification()[1]):
        names = safetensors.torch.load(one.weights)
        assert {name.split(".")[5] for name in names} <= {"self_attn", "block_sparse_moe"}


def test_a_checkpoint_needs_its_init_from_no_more(dense, tmp_path):
    learner = trained(make_spec(dense))
    learner.save(tmp_path)
    resumed = start(make_spec(dense, lora={"initFrom": "/gone"}), checkpoint=tmp_path)
    assert resumed.policy.serialise(None) == learner.policy.serialise(None)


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
    adapter, exports, files = learner.weights, [], []
    for _ in range(2):
        adapter.served.normal_()
        exports.append(learner.policy.serialise(None).weights)
        files.append(serialise(adapter.split(adapter.served)))
    assert exports == files


@pytest.mark.filterwarnings("ignore:.*changes the base weights")
@pytest.mark.parametrize("how", ["pissa", "pissa_niter_2", "olora", "OLoRA"])
def test_an_adapter_on_changed_base_weights_is_refused_until_converted(dense, tmp_path, how):
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights=how)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(dense), config)
    model.save_pretrained(tmp_path / "plain")
    spec = make_spec(dense, lora={"rank": 2, "alpha": 4, "initFrom": str(tmp_path / "plain")})
    assert f"init_lora_weights: {how}," in refusal(spec, "InvalidLora")

    logprobs = plain_logprobs(model, TOKENS).tolist()
    edit(tmp_path / "plain", init_lora_weights=True)
    model.save_pretrained(tmp_path, path_initial_model_for_weight_conversion=tmp_path / "plain")
    learner = start(make_spec(dense, lora={"initFrom": str(tmp_path)}))
    assert learner.policy.serialise(TOKENS).probe.logprobs == pytest.approx(logprobs, abs=1e-4)


def edit(adapter, **options):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


@pytest.mark.parametrize("how", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
@pytest.mark.filterwarnings("ignore:.*eva")
def test_an_adapter_that_is_taken_gives_the_model_that_peft_gives(dense, foreign, how):
    edit(foreign[0], init_lora_weights=how, lora_dropout=0.5, bias="all")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(dense), foreign[0])
    learner = start(make_spec(dense, lora={"initFrom": str(foreign[0])}))
    expected = plain_logprobs(model, TOKENS).tolist()
    assert learner.policy.serialise(TOKENS).probe.logprobs == pytest.approx(expected, abs=1e-4)


VARIANTS = {
    *("use_rslora", "use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("rank_pattern", "alpha_pattern", "alora_invocation_tokens", "trainable_token_indices"),
    *("velora_config", "monteclora_config", "arrow_config", "kasa_config"),
}


def test_every_option_of_peft_has_been_judged():
    options = {field.name for field in dataclasses.fields(LoraConfig)}
    assert options - HARMLESS <= {*VARIANTS, "init_lora_weights"}


def test_every_option_that_changes_the_model_is_refused_by_name(dense, foreign):
    spec = make_spec(dense, lora={"initFrom": str(foreign[0])})
    for how in ("corda", "astra", "loftq", "lora_ga", "of_a_later_peft"):
        edit(foreign[0], init_lora_weights=how)
        assert how in refusal(spec, "InvalidLora")
    for option in (*VARIANTS, "of_a_later_peft"):
        edit(foreign[0], init_lora_weights=True, **{option: [1]})
        assert option in refusal(spec, "InvalidLora")
        edit(foreign[0], **{option: None})


@pytest.mark.parametrize("path", ["sft", ".", "../runs/sft", "runs/first/adapter", "~/sft"])
def test_a_relative_init_from_is_told_what_it_may_be(dense, path):
    message = refusal(make_spec(dense, lora={"initFrom": path}), "InvalidLora")
    assert "relative path" in message and "Internet" not in message


def test_a_model_that_holds_an_adapter_is_refused(dense, foreign):
    shutil.copytree(dense, foreign[0], dirs_exist_ok=True)
    message = refusal(make_spec(foreign[0]), "InvalidModel")
    assert "adapter_config.json" in message and "lora.initFrom" in message


def test_a_checkpoint_of_a_wrappers_text_model_alone_resumes(model_of, tmp_path):
    """Release 0.1.0 loaded Qwen3.5 so, and named its tensors without `language_model`."""
    spec = make_spec(model_of("qwen3_5"))
    learners = [trained(spec)]
    learners[0].accumulate(groups())
    learners[0].update(spec.training, 1, last=True)
    learners[0].save(tmp_path)
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    old = {name.replace(".language_model", ""): tensor for name, tensor in tensors.items()}
    text_model = AutoModelForCausalLM.from_pretrained(spec.model.name)
    text_model.get_submodule(min(old).removeprefix("base_model.model.").partition(".lora_")[0])
    file.write_bytes(serialise(old))
    learners.append(start(spec, checkpoint=tmp_path))
    for learner in learners:
        learner.accumulate(groups(seed=1))
        learner.update(spec.training, 2, last=True)
    assert learners[0].weights.master.equal(learners[1].weights.master)
