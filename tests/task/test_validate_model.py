"""What `rljob validate` says of the model."""

import json
import re
import shutil

import pytest

from rljob.cli.train import validate as command
from rljob.core.text import size
from tests.models import tiny_model
from tests.quantized import quantize
from tests.task.test_validate import validate  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def verdict(validate, tokenizer_folder, tmp_path):  # noqa: F811
    def verdict(config, code=0, **fields):
        folder = shutil.copytree(tokenizer_folder, tmp_path / "model", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        result = validate({}, model={"name": str(folder), "maxLength": 64}, **fields)
        assert result.exit_code == code, result.output
        return result.output

    return verdict


def test_it_says_the_way_and_the_needs_without_weights(verdict):
    said = verdict({"model_type": "qwen3"})
    for line in (
        "family: Qwen3; trains on text only",
        "way: fast",
        r"trainer, each GPU: about \S+ GiB with gradient checkpointing, \S+ GiB without",
        r"replica, each GPU: about \S+ GiB for one sample, \S+ GiB for its 256 ",
        r"disk: about \S+ GiB",
    ):
        assert re.search(line, said), said
    assert "GiB without" not in verdict({"model_type": "qwen3"}, trainer={"shardModel": True})


def test_it_says_the_requests_and_the_size_that_the_name_does_not_tell(verdict):
    said = verdict({"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25})
    assert "requests of a replica's vLLM: cpu 2, memory 6Gi, ephemeral-storage " in said
    assert "leave the model out. Set model.parameters to 1.6B" in said


@pytest.mark.parametrize(
    ("trainer", "warned"),
    [
        ({}, True),
        ({"replicas": 1}, False),
        ({"shardModel": False}, False),
        ({"resources": {"limits": {"memory": "9Gi"}}}, True),
        ({"resources": {"limits": {"rdma/ib": 1}}}, False),
    ],
)
def test_it_warns_of_a_model_that_is_sharded_over_tcp(verdict, trainer, warned):
    sharded = {"replicas": 2, "gpus": 2, "shardModel": True}
    said = verdict({"model_type": "qwen3", "num_hidden_layers": 1}, trainer=sharded | trainer)
    assert ("NCCL will use TCP" in said) == warned


def test_it_gives_the_size_of_a_quantised_models_files(validate, tmp_path):  # noqa: F811
    model = tiny_model(tmp_path / "model", "qwen3_vl")
    quantize(model, "fp8-block")
    said = validate({}, model={"name": str(model), "maxLength": 64}).output
    assert "Qwen3-VL; trains on text and pictures" in said
    assert "weights: FP8, which the trainer holds as bfloat16" in said
    assert f"disk: about {size((model / 'model.safetensors').stat().st_size)} " in said


def test_a_family_outside_the_table_trains_the_slow_way(verdict):
    said = verdict({"model_type": "gpt2"})
    assert "gpt2, which is untested; trains on text only" in said
    assert "way: slow" in said and "activations of 64 tokens" in said


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "unheard_of"}, "cannot load the family unheard_of"),
        ({"model_type": "t5"}, "cannot load the family t5"),
        ({"model_type": "own", "auto_map": {"AutoModelForCausalLM": "m.M"}}, "trustRemoteCode"),
        ({"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}}, "with awq"),
    ],
)
def test_a_model_that_cannot_train_is_refused_by_name(verdict, config, words):
    said = verdict(config, code=2)
    assert words in said and "trains on" not in said


def test_without_torch_it_still_says_the_way(verdict, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: name != "torch")
    said = verdict({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}})
    assert "way: slow, one sample in a pass, as its RoPE (dynamic)" in said
    assert "skipped: the model's layers" in said and "as far as it was checked" in said


def test_it_warns_of_a_module_that_vllm_cannot_adapt(verdict):
    assert "this family's qkv_proj" in verdict({"model_type": "phi3"})
    assert "qkv_proj" not in verdict({"model_type": "phi3"}, lora={"targetModules": ["o_proj"]})


def test_it_refuses_a_family_that_vllm_gives_no_adapter(verdict):
    assert "LoRA adapters for the family gemma3n" in verdict({"model_type": "gemma3n"}, code=2)


def test_it_advises_on_full_weights(verdict):
    full = {"weights": "Full", "steps": 1}
    said = verdict({"model_type": "phi3"}, training=full, lora={"experts": True})
    for words in (
        "weights, gradients and optimiser",
        "room to reload",
        "skipped: the room on disk",
        "do nothing: lora.experts",
        "learningRate is 1e-05, which suits LoRA",
    ):
        assert words in said
    assert "qkv_proj" not in said and "adapter slots" not in said
    said = verdict({"model_type": "phi3"}, training=full | {"learningRate": 1e-6})
    assert "LoRA" not in said and "lora." not in said


def test_it_refuses_a_claim_that_is_too_small_for_full_weights(validate, tmp_path):  # noqa: F811
    model = {"name": str(tiny_model(tmp_path / "model")), "maxLength": 64}
    full = {"weights": "Full", "steps": 1}
    result = validate({}, model=model, training=full, storage={"size": "100Ki"})
    assert result.exit_code == 1 and "Set storage.size to 1Gi" in result.output
