"""Warm start, distillation, truncated sampling and the user's algorithm, in whole local runs."""

import json
import re
import shutil
from statistics import fmean

import pytest
import safetensors.torch
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines import require_vllm
from tests.models import tiny_model
from tests.rig import lines
from tests.runs.helpers import Run, write_job
from tests.runs.learning.troubles import EXAMPLES
from tests.task.helpers import write

DEMOS = [{"prompt": f"Row {n}:", "completion": "é" * (1 + n % 3)} for n in range(10)]
ALGORITHM = """
    def loss(log_p, log_q, advantages, entropy, bonus):
        return -advantages * (log_p - log_q).exp() - bonus * entropy

    def advantage(rewards, lengths):
        return [reward - 100 * length for reward, length in zip(rewards, lengths)]
"""


def adapter(output):
    return safetensors.torch.load_file(output / "adapter/adapter_model.safetensors")


def plain_loss(model, tokenizer, rows):
    """transformers' own loss on the completions and the token that ends them."""
    prompts = [tokenizer.encode(row["prompt"]) for row in rows]
    ends = [[*tokenizer.encode(row["completion"]), tokenizer.eos_token_id] for row in rows]
    width = max(len(prompt + end) for prompt, end in zip(prompts, ends, strict=True))
    ids, labels = torch.zeros(len(rows), width).long(), torch.full((len(rows), width), -100)
    for at, (prompt, end) in enumerate(zip(prompts, ends, strict=True)):
        ids[at, : len(prompt + end)] = torch.tensor(prompt + end)
        labels[at, len(prompt) : len(prompt + end)] = torch.tensor(end)
    return model(input_ids=ids, labels=labels).loss.item()


@pytest.mark.slow
@pytest.mark.soak
def test_a_warm_start_alone_has_transformers_loss_and_survives_a_kill_bit_for_bit(tmp_path):
    model, steps = tiny_model(tmp_path / "model"), 120

    def job(**warm):
        settings = {"dataset": {"source": "demos.jsonl"}, "steps": steps, "batchSize": 3} | warm
        manifest = write_job(
            tmp_path / "job",
            model,
            dataset={"source": None},
            rewards=[],
            warmStart=settings | {"learningRate": 0.003},
            training={"steps": 0},
            inference={"gpus": 1},
        )
        write(manifest.parent, {"demos.jsonl": DEMOS})
        return manifest

    with Run(job(), tmp_path / "whole") as whole:
        assert re.search(r"warm start.* 120/120", whole.ends(0))
    assert not list(whole.output.glob("logs/inference*"))
    history = lines(whole.output / "warmstart.jsonl")
    assert fmean(line["loss"] for line in history[-5:]) < history[0]["loss"] / 2

    with Run(job(), tmp_path / "run") as run:
        run.says("supervised step 25:", "trainer.log")
        run.kill()
    assert not (run.output / "adapter").exists()
    with Run(job(), run.output) as run:
        run.ends(0)
    assert (run.output / "logs/trainer.log").read_text().count("supervised step 1:") == 1
    losses = [line["loss"] for line in lines(run.output / "warmstart.jsonl")]
    assert losses == [line["loss"] for line in history]
    torch.testing.assert_close(adapter(run.output), adapter(whole.output), rtol=0, atol=0)

    # A step over all the rows, from the trained adapter.
    manifest = job(steps=1, batchSize=len(DEMOS))
    shutil.copytree(whole.output / "adapter", manifest.parent / "start")
    manifest.write_text(manifest.read_text().replace("rank: 8", "rank: 8\n    initFrom: ./start"))
    with Run(manifest, tmp_path / "one") as run:
        run.ends(0)
    plain = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), whole.output / "adapter"
    )
    expected = plain_loss(plain, AutoTokenizer.from_pretrained(model), DEMOS)
    (line,) = lines(run.output / "warmstart.jsonl")
    assert line["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.vllm
def test_every_part_of_a_recipe_in_one_job(tmp_path):
    require_vllm()
    model, teacher = tiny_model(tmp_path / "model"), tiny_model(tmp_path / "teacher", seed=1)
    sets = [{"name": "greedy"}, {"name": "first", "temperature": 1, "topK": 1, "maxTokens": 1}]
    mix = [
        {"name": "scored", "source": "rows.jsonl", "weight": 3},
        {"name": "taught", "source": "demos.jsonl", "rewards": []},
    ]
    manifest = write_job(
        tmp_path / "job",
        model,
        dataset={"source": None, "mix": mix},
        warmStart={"dataset": {"source": "demos.jsonl"}, "steps": 2, "learningRate": 1e-12},
        teacher={"model": str(teacher), "gpus": 0},
        rollout={"topP": 0.8, "temperature": 0.9, "promptsPerStep": 4},
        training={
            "steps": 6,
            "loss": {"function": "algo:loss", "args": {"bonus": 0.01}},
            "advantage": {"function": "algo:advantage"},
        },
        evaluation={"datasets": [one | {"source": "rows.jsonl"} for one in sets]},
        output={"saveRollouts": True},
    )
    write(manifest.parent, {"demos.jsonl": DEMOS, "algo.py": ALGORITHM})
    with Run(manifest, tmp_path / "run") as run:
        run.ends(0)

    for line in lines(run.output / "metrics.jsonl"):
        assert line["meanRatio"] == pytest.approx(1, abs=1e-4) and line["mismatchKL"] < 1e-8
        assert 0 < line["entropy"] < 5.3 and line["teacherKL"] > 0 and line["gradNorm"] > 0
        assert {name: one["prompts"] for name, one in line["datasets"].items()} == {
            "scored": 3,
            "taught": 1,
        }
    for line in lines(run.output / "rollouts/step-000001.jsonl"):
        taught = line["dataset"] == "taught"
        assert line["advantage"] == 0 if taught else line["advantage"] < -98

    # With one token and one candidate, the sampler's logprob is 0, so the KL is the teacher's.
    greedy, first = json.loads((run.output / "evaluation/step-000000.json").read_text())
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (model, teacher))
    surprises = []
    for row in lines(manifest.parent / "rows.jsonl"):
        ids = torch.tensor([[*row["prompt"].encode()]])
        chosen = student(ids).logits[0, -1].argmax()
        surprises.append(-teacher(ids).logits[0, -1].log_softmax(-1)[chosen].item())
    assert first["teacherKL"] == pytest.approx(fmean(surprises), rel=1e-4)
    assert greedy["prompts"] == 11 and greedy["teacherKL"] is None


@pytest.mark.soak
@pytest.mark.vllm
def test_a_mix_keeps_its_ratio_through_a_kill_and_a_resume(tmp_path):
    require_vllm()
    weights, steps = {"often": 3, "seldom": 1}, 40
    mix = [{"name": name, "source": "rows.jsonl", "weight": n} for name, n in weights.items()]
    manifest = write_job(
        tmp_path / "job",
        tiny_model(tmp_path / "model"),
        dataset={"source": None, "mix": mix},
        rollout={"promptsPerStep": 4},
        training={"steps": steps},
        checkpoint={"everySteps": 3},
    )
    with Run(manifest, tmp_path / "run") as run:
        run.reaches(7)
        run.kill()
    assert run.step < steps
    with Run(manifest, run.output) as run:
        run.ends(0)
    history = lines(run.output / "metrics.jsonl")
    drawn = [{name: one["prompts"] for name, one in line["datasets"].items()} for line in history]
    assert drawn == [weights] * steps
    trained = [one for line in lines(run.output / "outcomes.jsonl") for one in line["trained"]]
    assert len(set(map(tuple, trained))) == len(trained) == 4 * steps


def example(name, folder, edit=lambda text: text):
    require_vllm()
    manifest = shutil.copytree(EXAMPLES / name, folder / "job") / "job.yaml"
    manifest.write_text(edit(manifest.read_text()))
    with Run(manifest, folder / "run") as run:
        run.ends(0)
    results = sorted(run.output.glob("evaluation/*.json"))
    return run.output, [json.loads(file.read_text())[0] for file in results]


@pytest.mark.soak
@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_the_warm_start_example_learns_only_after_its_warm_start(tmp_path):
    _, (before, after) = example("warm-start", tmp_path / "warm")
    assert before["reward"] < 0.6 and after["reward"] > 0.8

    def without(text):
        return re.sub(r"  warmStart:.*\n(    .*\n)+", "", text)

    output, results = example("warm-start", tmp_path / "cold", without)
    assert {line["reward"] for line in (*results, *lines(output / "metrics.jsonl"))} == {0}


@pytest.mark.soak
@pytest.mark.vllm
@pytest.mark.timeout(3600)
def test_the_distillation_example_comes_a_third_nearer_to_its_teacher(tmp_path):
    output, (before, after) = example("distillation", tmp_path)
    assert 0 < after["teacherKL"] < 2 / 3 * before["teacherKL"]
    assert {line["reward"] for line in lines(output / "metrics.jsonl")} == {None}
