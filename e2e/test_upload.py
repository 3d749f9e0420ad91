"""A job starts from an adapter on this computer: a small one is shipped, a large one uploaded."""

import shutil

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from e2e import jobs
from e2e.kube import ROOT, Job, python_image

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.usefixtures("tiny_task")
@pytest.mark.parametrize(
    ("way", "rank"), [pytest.param("shipped", 8, marks=pytest.mark.soak), ("uploaded", 512)]
)
def test_a_job_starts_from_an_adapter(namespace, plugin, tiny_model_folder, tmp_path, way, rank):
    project = shutil.copytree(ROOT / "e2e/task", tmp_path / "project")
    config = LoraConfig(r=rank, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained(tiny_model_folder)
    get_peft_model(base, config).save_pretrained(project / "sft")
    manifest = jobs.tiny(way)
    spec = manifest["spec"]
    spec["training"] = {"steps": 1, "learningRate": 1e-9}
    spec["lora"] = {"initFrom": "./sft", "rank": rank, "alpha": 8}
    if way == "uploaded":
        assert (project / "sft" / WEIGHTS).stat().st_size > 1 << 20
        upload = ("upload", project / "sft", "pvc://mine/sft", f"--image={python_image()}")
        spec |= yaml.safe_load(plugin(*upload, "--create").splitlines()[-1])
        assert "already on the claim" in plugin(*upload)
        assert not namespace.list("pods", "rljob.dev/role=upload")

    (project / "job.yaml").write_text(yaml.safe_dump(manifest))
    assert (WEIGHTS in plugin("submit", project / "job.yaml")) == (way == "shipped")
    Job(namespace, way).wait_for_phase("Succeeded")
    plugin("export", way, "-o", "result")
    given, result = (load_file(one / WEIGHTS) for one in (project / "sft", tmp_path / "result"))
    torch.testing.assert_close(result, given)
