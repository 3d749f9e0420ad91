"""Whole local runs: real vLLM, the real learner, real reward workers."""

import json
import re
import signal

import pytest
import safetensors.torch
import torch

from tests.cli.helpers import Terminal, has_curves, rljob
from tests.cli.test_merge import assert_merged
from tests.engines import require_vllm
from tests.models import MOE_FAMILIES, RECURRENT_FAMILIES, tiny_model
from tests.rig import lines
from tests.runs.helpers import LATENT_ON_A_CPU, Run, write_job

pytestmark = pytest.mark.vllm
STEPS = 24


@pytest.fixture(autouse=True)
def vllm():
    require_vllm()


def adapter(run):
    return safetensors.torch.load_file(run.output / "adapter/adapter_model.safetensors")


def status(output):
    return json.loads((output / "status.json").read_text())


def interrupt(run):
    """Ctrl-C saves every step, and leaves no process."""
    children = run.children()
    run.process.send_signal(signal.SIGINT)
    assert re.search(r"^Suspended.*the same command resumes", run.ends(1), re.M | re.S)
    assert not [child for child in children if child.is_running() and child.status() != "zombie"]
    assert status(run.output)["checkpoint"]["step"] == run.step


def assert_replayed(output):
    for line in lines(output / "metrics.jsonl"):
        assert line["routingAgreement"] > 0.99
        assert line["routingUnrecorded"] == 0
        assert line["mismatchKL"] < 1e-6 < line["gradNorm"]
    assert status(output)["routerReplay"]["active"]


def test_two_sharded_ranks_survive_a_kill_and_after_ctrl_c_one_rank_finishes(tmp_path):
    model, output = tiny_model(tmp_path / "model", "qwen3_moe"), tmp_path / "run"

    def job(steps, **trainer):
        settings = {"routerReplay": {"enabled": True}, "checkpoint": {"everySteps": 1}}
        training = {"steps": steps, "learningRate": 0.005}
        return write_job(tmp_path / "job", model, training=training, trainer=trainer, **settings)

    with Run(job(1_000_000, replicas=2, shardModel=True), output) as run:
        run.reaches(2)
        ranks = run.children("rljob.learner.distributed.local_rank")
        assert len(ranks) == 2
        max(ranks, key=lambda rank: rank.pid).kill()
        run.says("rank 1 of 2 was lost: killed by SIGKILL")
        run.reaches(run.step + 1)
        interrupt(run)
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != "zombie"]
    assert re.findall(r"^step +(\d+)/", run.text, re.MULTILINE)[:2] == ["1", "2"]

    steps = run.step + 2
    with Terminal("run", job(steps), f"--output={output}") as terminal:
        picture = terminal.ends(0)
    assert re.search(rf"^test +Succeeded .* {steps}/{steps}", picture, re.M) and has_curves(picture)
    assert "Starting" not in picture and "Starting" in terminal.raw.decode()

    assert (status(output)["phase"], status(output)["attempt"]) == ("Succeeded", 3)
    assert [line["step"] for line in lines(output / "metrics.jsonl")] == [*range(1, steps + 1)]
    assert_replayed(output)  # the sampler has rank 0's weights, and both ranks measure the mismatch
    assert "Row " in rljob("samples", output)
    rljob("export", output, "--merge", "-o", tmp_path / "merged")
    assert_merged(tmp_path / "merged", model, output / "adapter", moved=0.01)


@pytest.mark.soak
def test_runs_side_by_side_and_a_much_killed_one_ends_where_a_calm_one_does(tmp_path):
    settings = {"training": {"steps": STEPS}, "checkpoint": {"everySteps": 5}}
    job = write_job(tmp_path / "job", tiny_model(tmp_path / "model"), **settings)
    with Run(job, tmp_path / "calm") as calm:
        with Run(job, tmp_path / "rough") as rough:
            rough.reaches(3)
            interrupt(rough)
            assert rough.step < STEPS

        with Run(job, tmp_path / "rough") as rough:
            rough.reaches(max(12, rough.step + 1))
            for victim in (*rough.children("--uds="), *rough.children("rljob.learner")):
                victim.kill()
            text = rough.ends(0)
        calm.ends(0)

    assert "restarting the vLLM" in text
    assert re.findall(r"^step +(\d+)/", calm.text, re.MULTILINE) == [*map(str, range(1, STEPS + 1))]
    assert "step  1/" not in text
    assert status(rough.output)["attempt"] == 3
    expected, found = lines(calm.output / "metrics.jsonl"), lines(rough.output / "metrics.jsonl")
    assert [line["reward"] for line in found] == [line["reward"] for line in expected]
    assert [line["step"] for line in found] == list(range(1, STEPS + 1))
    assert max(line["mismatchKL"] for line in found) < 1e-6
    assert lines(rough.output / "outcomes.jsonl") == lines(calm.output / "outcomes.jsonl")
    torch.testing.assert_close(adapter(rough), adapter(calm), atol=1e-4, rtol=0)
    moved = max(tensor.abs().max() for name, tensor in adapter(calm).items() if "lora_B" in name)
    assert moved > 0.01


@pytest.mark.soak
@pytest.mark.parametrize("family", [f for f in MOE_FAMILIES if f not in RECURRENT_FAMILIES])
def test_every_mixture_of_experts_trains_with_replay(tmp_path, family):
    """Recurrent ones, which need bfloat16, have replay in `test_families.py`."""
    model = tiny_model(tmp_path / "model", family)
    settings = LATENT_ON_A_CPU if family == "deepseek_v3" else {}
    job = write_job(tmp_path / "job", model, routerReplay={"enabled": True}, **settings)
    with Run(job, tmp_path / "run") as run:
        run.ends(0)
    assert_replayed(run.output)
