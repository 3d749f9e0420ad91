"""Whole local runs with full weights: real vLLM, the real learner, real patches."""

import json
import shutil
import signal
from statistics import fmean

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.models.families import FAMILIES
from tests.cli.helpers import rljob
from tests.engines import require_vllm
from tests.learner.helpers import tensors_of
from tests.models import MOE_FAMILIES, RECURRENT_FAMILIES, VISION_FAMILIES, tiny_model
from tests.rig import lines, merge
from tests.runs.helpers import LATENT_ON_A_CPU, Run, add_pictures, write_job
from tests.runs.test_recipe import DEMOS, EXAMPLES

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def vllm():
    require_vllm()


def full_job(folder, model, /, **changes):
    full = {"lora": {"rank": 32}, "training": {"weights": "Full", "learningRate": 0.001}}
    return write_job(folder / "job", model, **merge(full, changes))


def weights(folder):
    return tensors_of(folder.glob("*.safetensors"))


def trained(job, output):
    with Run(job, output) as run:
        run.ends(0)
    return lines(output / "metrics.jsonl")


def test_a_warm_start_and_rl_with_a_kl_term_move_every_tensor(tmp_path):
    model, output = tiny_model(tmp_path / "model"), tmp_path / "run"
    job = full_job(
        tmp_path,
        model,
        warmStart={"dataset": {"source": "demos.jsonl"}, "steps": 2, "learningRate": 0.001},
        training={"steps": 4, "loss": {"klCoefficient": 0.1}},
        evaluation={"everySteps": 2, "datasets": [{"name": "all", "source": "rows.jsonl"}]},
    )
    (job.parent / "demos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in DEMOS))
    for line in trained(job, output):
        assert line["mismatchKL"] < 1e-8 < line["kl"]
    assert len(list(output.glob("evaluation/*.json"))) == 3 and not (output / "adapter").exists()

    rljob("export", output, "-o", tmp_path / "result")
    rljob("report", output, "-o", tmp_path / "report.html")
    base, result = (AutoModelForCausalLM.from_pretrained(f) for f in (model, tmp_path / "result"))
    for name, parameter in result.named_parameters():
        assert not parameter.equal(base.get_parameter(name)), name
    assert AutoTokenizer.from_pretrained(tmp_path / "result").chat_template


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_quickstart_learns_with_full_weights(tmp_path):
    job = shutil.copytree(EXAMPLES / "quickstart", tmp_path / "job") / "job.yaml"
    changes = {
        "training": {"weights": "Full", "learningRate": 5e-5},
        "sync": {"maxStaleness": 0},
        "inference": {"replicas": 1},
    }
    job.write_text(yaml.safe_dump(merge(yaml.safe_load(job.read_text()), {"spec": changes})))
    history = trained(job, tmp_path / "run")
    rewards = [line["reward"] for line in history]
    assert fmean(rewards[:2]) < 0.3 and fmean(rewards[-3:]) > 0.8, rewards
    assert max(line["mismatchKL"] for line in history) < 1e-4


@pytest.mark.soak
def test_a_teacher_draws_the_full_weights_towards_it(tmp_path):
    teacher = {"model": str(tiny_model(tmp_path / "teacher", seed=1)), "gpus": 0}
    settings = {"rewards": [], "rollout": {"samplesPerPrompt": 32}, "training": {"steps": 30}}
    job = full_job(tmp_path, tiny_model(tmp_path / "model"), teacher=teacher, **settings)
    gaps = [line["teacherKL"] for line in trained(job, tmp_path / "run")]
    assert 0 < fmean(gaps[-5:]) < 0.8 * fmean(gaps[:5]), gaps


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_much_killed_run_on_changing_ranks_ends_where_a_calm_one_does(tmp_path):
    model, output, steps = tiny_model(tmp_path / "model"), tmp_path / "rough", 24

    def job(ranks):
        settings = {"training": {"steps": steps}, "checkpoint": {"everySteps": 5}}
        return full_job(tmp_path, model, trainer={"replicas": ranks}, **settings)

    with Run(job(2), output) as run:
        for step, victim in (2, "rljob.sidecar"), (7, "local_rank"), (11, "--uds="):
            run.reaches(step)
            run.children(victim)[-1].kill()
        run.reaches(14)
        run.process.send_signal(signal.SIGINT)
        assert "rank 1 of 2 was lost" in run.ends(1) and run.step < steps
    found, expected = trained(job(1), output), trained(job(1), tmp_path / "calm")
    assert [line["reward"] for line in found] == [line["reward"] for line in expected]
    assert max(line["mismatchKL"] for line in found) < 1e-8
    assert lines(output / "outcomes.jsonl") == lines(tmp_path / "calm/outcomes.jsonl")
    ours, theirs, base = map(weights, (output / "model", tmp_path / "calm/model", model))
    for name, tensor in theirs.items():
        assert torch.dist(ours[name], tensor) < 0.01 * torch.dist(tensor, base[name]), name


@pytest.mark.soak
@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].reloads])
def test_every_family_is_swapped_and_verified(tmp_path, family):
    """Mixtures have replay, and vision models see pictures."""
    rounded, model = family in RECURRENT_FAMILIES, tiny_model(tmp_path / "model", family)
    job = full_job(
        tmp_path,
        model,
        model={"dtype": "bfloat16" if rounded else "float32", "maxLength": 256},
        dataset={"format": "Chat"},
        rollout={"promptsPerStep": 3},
        routerReplay={"enabled": family in MOE_FAMILIES},
        **(LATENT_ON_A_CPU if family == "deepseek_v3" else {}),
    )
    for line in trained(add_pictures(job) if family in VISION_FAMILIES else job, tmp_path / "run"):
        assert line["mismatchKL"] < (3e-4 if rounded else 1e-6) < line["gradNorm"]
        assert line.get("routingAgreement", 1) > 0.9
