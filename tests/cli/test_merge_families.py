"""A merged model is laid out as its base is, and computes as base and adapter do."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from rljob.api.errors import JobError
from rljob.cli.results.base_model import BaseModelSource
from rljob.cli.results.merge import merge
from tests.cli.helpers import rljob
from tests.cli.test_merge import finished_run
from tests.models import MOE_FAMILIES, VISION_FAMILIES, tiny_model
from tests.quantized import edit_config, quantize, save

pytestmark = pytest.mark.slow
TOKENS = torch.arange(40, 60)[None]


def merged(run, *options):
    rljob("export", run, "--merge", "-o", run.with_name("merged"), *options)
    return run.with_name("merged")


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def layout(folder):
    shapes = {name: tensor.shape for name, tensor in stored(folder).items()}
    return shapes, json.loads((folder / "config.json").read_text())


@torch.no_grad()
def assert_computes_as(folder, loader, base, adapter):
    untrained = base(TOKENS).logits
    expected = PeftModel.from_pretrained(base, adapter)(TOKENS).logits
    assert (expected - untrained).abs().max() > 0.05
    found = loader.from_pretrained(folder)(TOKENS).logits
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *((family, None) for family in ("gemma3", "gemma4", "mistral3", "mixtral", "qwen2_5_vl")),
        *((family, None) for family in ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "smolvlm")),
        *(("qwen3_moe", "fp8-block"), ("gpt_oss", "mxfp4"), ("qwen3_vl", "ct-w4a16")),
    ],
)
def test_only_the_weights_differ_from_the_plain_base(tmp_path, family, form):
    model = tiny_model(tmp_path / "model", family)
    plain = quantize(model, form) if form else model
    run = finished_run(tmp_path / "run", model, experts=family in MOE_FAMILIES)
    folder = merged(run)
    loader = AutoModelForImageTextToText if family in VISION_FAMILIES else AutoModelForCausalLM
    assert_computes_as(folder, loader, loader.from_pretrained(plain), run / "adapter")
    assert layout(folder) == layout(plain)
    files = {path.name for path in folder.iterdir()}
    assert files == {"README.md", *(path.name for path in plain.iterdir())}
    assert type(AutoProcessor.from_pretrained(folder)) is type(AutoProcessor.from_pretrained(plain))


def test_the_bases_other_files_and_tensors_are_kept(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_5")
    head = "mtp.layers.0.mlp.up_proj.weight"
    save(stored(model) | {head: torch.randn(128, 64)}, model)
    plain = quantize(model, "fp8-block")
    edit_config(model, auto_map={"AutoConfig": "own.Config"})
    kept = {
        "generation_config.json": '{"top_k": 20, "do_sample": true}',
        "own.py": "class Config: ...",
        "additional_chat_templates/tools.jinja": "{{ tools }}",
    }
    (model / "additional_chat_templates").mkdir()
    for name, text in (kept | {"params.json": "{}", "hf_quant_config.json": "{}"}).items():
        (model / name).write_text(text)
    run = finished_run(tmp_path / "run", model)
    folder = merged(run)

    assert {name: (folder / name).read_text() for name in kept} == kept
    assert not (folder / "params.json").exists() and not (folder / "hf_quant_config.json").exists()
    assert layout(folder)[1]["auto_map"] == {"AutoConfig": "own.Config"}
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == stored(plain).keys()
    assert torch.equal(load_file(folder / files[head])[head], stored(plain)[head])
    loader = AutoModelForImageTextToText
    assert_computes_as(folder, loader, loader.from_pretrained(plain), run / "adapter")


def test_the_config_names_the_chosen_dtype(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_vl")
    quantize(model, "fp8-block")
    folder = merged(finished_run(tmp_path / "run", model), "--dtype=float16")
    assert {tensor.dtype for tensor in stored(folder).values()} == {torch.float16}
    assert "float32" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", {"target_modules": ["mlp.up_proj", "linear_attn.in_proj_qkv"]}),
        ("qwen3_5", {"target_modules": ["model.layers.1.self_attn.q_proj"]}),
        (
            "qwen3_5_moe",
            {
                "target_modules": ["self_attn.o_proj"],
                "target_parameters": ["mlp.experts.down_proj"],
            },
        ),
    ],
)
def test_an_adapter_trained_without_the_vision_wrapper_merges(tmp_path, family, targets):
    model = tiny_model(tmp_path / "model", family)
    adapter, folder = tmp_path / "adapter", tmp_path / "merged"
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32, **targets)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(adapter)
    assert all(name.startswith("base_model.model.model.layers.") for name in stored(adapter))
    merge(adapter, folder, BaseModelSource.of(adapter, None), "auto", trust_remote_code=False)
    base = AutoModelForCausalLM.from_pretrained(model)
    assert_computes_as(folder, AutoModelForImageTextToText, base, adapter)
    assert layout(folder) == layout(model)


def test_an_adapter_whose_tensors_have_other_names_is_refused(tmp_path):
    adapter = finished_run(tmp_path / "run", tiny_model(tmp_path / "model")) / "adapter"
    renamed = {name.replace("layers.1", "layers.7"): t for name, t in stored(adapter).items()}
    save_file(renamed, adapter / "adapter_model.safetensors")
    with pytest.raises(JobError, match=r"no tensor for .*layers\.1"):
        merge(
            adapter,
            tmp_path / "merged",
            BaseModelSource.of(adapter, None),
            "auto",
            trust_remote_code=False,
        )
