"""Whole local runs: real vLLM, the real learner, real reward workers."""

import json
import os
import re
import signal

import pytest
import safetensors.torch
import torch

from tests.cli.helpers import Terminal, has_curves, rljob
from tests.cli.test_merge import assert_merged
from tests.engines import require_vllm
from tests.models import MOE_FAMILIES, tiny_model
from tests.rig import lines
from tests.runs.helpers import Run, write_job

pytestmark = pytest.mark.vllm
STEPS = 24
LATENT_ON_A_CPU = {
    # With its own kernels for latent attention, vLLM has no prefix cache, which routing needs.
    "env": [{"name": "VLLM_MLA_DISABLE", "value": "1"}],
    # The rotary kernel gives wrong logprobs here, and the replica would fail verification.
    "inference": {"args": ['-cc={"mode":0,"custom_ops":["all","-rotary_embedding"]}']},
}


@pytest.fixture(autouse=True)
def vllm():
    require_vllm()


def adapter(run):
    return safetensors.torch.load_file(run.output / "adapter/adapter_model.safetensors")


def test_runs_side_by_side_and_a_much_killed_one_ends_where_a_calm_one_does(tmp_path):
    settings = {"training": {"steps": STEPS}, "checkpoint": {"everySteps": 5}}
    job = write_job(tmp_path / "job", tiny_model(tmp_path / "model"), **settings)
    with Run(job, tmp_path / "calm") as calm:
        with Run(job, tmp_path / "rough") as rough:
            rough.reaches(3)
            children = rough.children()
            rough.process.send_signal(signal.SIGINT)
            assert re.search(r"^Suspended.*the same command resumes", rough.ends(1), re.M | re.S)
            assert not [
                child for child in children if child.is_running() and child.status() != "zombie"
            ]
            stopped = json.loads((rough.output / "status.json").read_text())
            assert stopped["checkpoint"]["step"] == rough.step < STEPS

        with Run(job, tmp_path / "rough") as rough:
            rough.reaches(max(12, rough.step + 1))
            for victim in (*rough.children("--uds="), *rough.children("rljob.learner")):
                victim.kill()
            text = rough.ends(0)
        calm.ends(0)

    assert "restarting the vLLM" in text
    assert re.findall(r"^step +(\d+)/", calm.text, re.MULTILINE) == [*map(str, range(1, STEPS + 1))]
    assert "step  1/" not in text
    assert json.loads((rough.output / "status.json").read_text())["attempt"] == 3
    expected, found = lines(calm.output / "metrics.jsonl"), lines(rough.output / "metrics.jsonl")
    assert [line["reward"] for line in found] == [line["reward"] for line in expected]
    assert [line["step"] for line in found] == list(range(1, STEPS + 1))
    assert max(line["mismatchKL"] for line in found) < 1e-6
    assert lines(rough.output / "outcomes.jsonl") == lines(calm.output / "outcomes.jsonl")
    torch.testing.assert_close(adapter(rough), adapter(calm), atol=1e-4, rtol=0)
    moved = max(tensor.abs().max() for name, tensor in adapter(calm).items() if "lora_B" in name)
    assert moved > 0.01


@pytest.mark.parametrize(
    "family", MOE_FAMILIES if os.environ.get("ALL_FAMILIES") else ["qwen3_moe"]
)
def test_a_mixture_of_experts_trains_with_replay(tmp_path, family):
    model = tiny_model(tmp_path / "model", family)
    settings = LATENT_ON_A_CPU if family == "deepseek_v3" else {}
    job = write_job(tmp_path / "job", model, routerReplay={"enabled": True}, **settings)
    output = tmp_path / "run"
    with Terminal("run", job, f"--output={output}") as terminal:
        picture = terminal.ends(0)

    assert re.search(r"^test +Succeeded .* 3/3", picture, re.MULTILINE) and has_curves(picture)
    assert "Starting" not in picture and "Starting" in terminal.raw.decode()
    assert "Row " in rljob("samples", output)
    rljob("export", output, "--merge", "-o", tmp_path / "merged")
    assert_merged(tmp_path / "merged", model, output / "adapter", moved=0.01)
    for line in lines(output / "metrics.jsonl"):
        assert line["routingAgreement"] > 0.99
        assert line["routingUnrecorded"] == 0
        assert line["mismatchKL"] < 1e-6 < line["gradNorm"]
    assert json.loads((output / "status.json").read_text())["routerReplay"]["active"]
