"""`export --merge`, on adapters that the real learner wrote."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cli.helpers import rljob
from tests.learner.helpers import make_spec, trained
from tests.models import tiny_model

pytestmark = pytest.mark.slow


def finished_run(folder, model, **lora):
    folder.mkdir()
    trained(make_spec(model, lora=lora)).save(folder)
    (folder / "status.json").write_text('{"phase": "Succeeded"}')
    return folder


@torch.no_grad()
def assert_merged(folder, model, adapter, moved=0.1):
    tokens = AutoTokenizer.from_pretrained(folder)("What is 3 + 4?", return_tensors="pt")
    base = AutoModelForCausalLM.from_pretrained(model)
    untrained = base(**tokens).logits
    expected = PeftModel.from_pretrained(base, adapter)(**tokens).logits
    assert (expected - untrained).abs().max() > moved
    found = AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not list(folder.glob("adapter*"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_merged_model_has_the_logits_of_base_plus_adapter(tmp_path, family):
    model = tiny_model(tmp_path / "model", family)
    run = finished_run(tmp_path / "run", model, experts=family == "qwen3_moe")
    rljob("export", run, "--merge", "-o", tmp_path / "merged")
    assert_merged(tmp_path / "merged", model, run / "adapter")


@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_it_merges_into_the_runs_commit_or_a_named_copy(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model")
    run = finished_run(tmp_path / "run", model)
    cached, commit, newer = tmp_path / "hub/models--org--model", "a" * 40, "b" * 40
    shutil.move(model, cached / "snapshots" / commit)
    merge = ("export", run, "--merge", "-o", tmp_path / "merged")
    assert "--base" in rljob(*merge, code=2)
    for shape in ({"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}):
        other = tiny_model(tmp_path / "other", **shape)
        assert "does not fit" in rljob(*merge, f"--base={other}", code=2)
    assert "not a folder" in rljob(*merge, f"--base={other}/config.json", code=2)
    (other / "model.safetensors").write_bytes(b"half a copy")
    assert "cannot load the base model" in rljob(*merge, f"--base={other}", code=2)

    tiny_model(cached / "snapshots" / newer, seed=1)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(newer)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    config = run / "adapter/adapter_config.json"
    from_hub = {"base_model_name_or_path": "org/model", "revision": commit}
    config.write_text(json.dumps(json.loads(config.read_text()) | from_hub))
    rljob(*merge)
    assert_merged(tmp_path / "merged", cached / "snapshots" / commit, run / "adapter")
