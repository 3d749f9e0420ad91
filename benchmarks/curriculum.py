"""Counts the tokens that each curriculum generates until it reaches the same held-out reward.

python -m benchmarks.curriculum

It runs `rljob run` on the CPU, with each curriculum for each seed. A row asks for the one-token
answer to a subject. A tiny model is first taught a quarter of the subjects, which are then solved.
Another quarter are hopeless, as it never says their answers. The rest it guesses, with odds that
differ by subject. The held-out rows ask about all subjects in other words.

Adaptive's steps shrink to half their prompts, so both also run with half the batch.
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.models import build_model
from benchmarks.throughput import LOOPBACK, OFFLINE

ANSWERS, SUBJECTS, ROWS, VOCABULARY = 8, 32, 128, 256
"""The token ids are: the answers, as many that are never said, the subjects, and filler."""
SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "eos_token_id": VOCABULARY - 1,
    "tie_word_embeddings": False,
}
SOLVED, HOPELESS = 0, 1
"""A subject's number modulo four."""
SAMPLES = 8
ARMS = {f"{name}-{size}": (name, size) for size in (16, 8) for name in ("Uniform", "Adaptive")}
"""Each with its curriculum and the prompts of a step."""
SHARES = (0.5, 0.75, 0.9)
"""Of what Uniform gains over its whole run."""


class Point(NamedTuple):
    tokens: float
    reward: float


Curve = dict[int, Point]
"""By evaluated step."""


def prompt(subject: int, rng: random.Random) -> list[int]:
    filler = [rng.randrange(2 * ANSWERS + SUBJECTS, VOCABULARY - 1) for _ in range(3)]
    return [*filler, 2 * ANSWERS + subject]


def prepare(folder: Path) -> None:
    """Write `model/`, `train.jsonl` and `test.jsonl`, unless they are there."""
    if (folder / "test.jsonl").exists():
        return
    rng, subjects = random.Random(0), range(SUBJECTS)
    answers = [rng.randrange(ANSWERS) + ANSWERS * (one % 4 == HOPELESS) for one in subjects]
    shutil.rmtree(folder / "model", ignore_errors=True)
    path = build_model("reference", folder / "model", **SHAPE)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    odds = torch.zeros(SUBJECTS, VOCABULARY)
    for one in subjects:
        if one % 4 == SOLVED:
            odds[one, answers[one]] = 1
        else:
            odds[one, :ANSWERS] = (0.7 * torch.randn(ANSWERS)).softmax(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(500):
        logits = model(torch.tensor([prompt(one, rng) for one in subjects])).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, odds).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(path)
    for name in ("train.jsonl", "test.jsonl"):
        with (folder / name).open("w") as file:
            for one in [*subjects] * (ROWS // SUBJECTS):
                text = " ".join(f"t{token}" for token in prompt(one, rng))
                file.write(json.dumps({"prompt": text, "answer": f"t{answers[one]}"}) + "\n")


def train(options: argparse.Namespace, arm: str, seed: int) -> Path:
    curriculum, prompts = ARMS[arm]
    folder = options.folder / "curriculum"
    spec = {
        "model": {"name": str(folder / "model"), "dtype": "float32", "maxLength": 16},
        "dataset": {"source": "train.jsonl", "format": "Raw", "curriculum": curriculum},
        "rewards": [{"name": "correct", "builtin": "exact"}],
        "rollout": {
            "promptsPerStep": prompts,
            "samplesPerPrompt": SAMPLES,
            "maxTokens": 1,
            "refill": options.refill,
        },
        "training": {"steps": options.steps, "learningRate": 1e-3, "seed": seed},
        "evaluation": {"everySteps": 5, "datasets": [{"name": "test", "source": "test.jsonl"}]},
        "inference": {"gpus": 0},
        "trainer": {"gpus": 0},
        "backoffLimit": 0,
    }
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "curriculum"}}
    (manifest := folder / "job.json").write_text(json.dumps(job | {"spec": spec}))
    output = options.folder / "runs" / f"curriculum-{arm}-{seed}"
    shutil.rmtree(output, ignore_errors=True)
    output.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "rljob.cli", "run", str(manifest), f"--output={output}"]
    with (log := output.with_suffix(".log")).open("w") as file:
        if subprocess.call(command, stdout=file, stderr=file, env=os.environ | OFFLINE | LOOPBACK):
            raise SystemExit(f"{log} ends:\n{log.read_text()[-2000:]}")
    return output


def generated(line: dict[str, Any]) -> int:
    """A step's tokens, with those of the groups that it threw away. A sample is one token."""
    if line["skippedPrompts"].keys() - {"NoSignal", "Resting"}:
        raise SystemExit(f"The tokens of this step cannot be counted: {line}")
    thrown_away = line["discardedGroups"] + line["skippedPrompts"].get("NoSignal", 0)
    return line["tokens"] + thrown_away * SAMPLES


def read_curve(output: Path) -> Curve:
    lines = (output / "metrics.jsonl").read_text().splitlines()
    tokens = [generated(json.loads(line)) for line in lines]
    results = [json.loads(file.read_text())[0] for file in sorted(output.glob("evaluation/*.json"))]
    return {one["step"]: Point(sum(tokens[: one["step"]]), one["reward"]) for one in results}


def mean_curve(curves: list[Curve]) -> Curve:
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    return {
        step: Point(*map(fmean, zip(*(curve[step] for curve in curves), strict=True)))
        for step in steps
    }


def compare(title: str, curves: dict[str, Curve]) -> None:
    """Print each arm's end, and its tokens to each target, also as a share of the first's."""
    uniform = curves["Uniform-16"]
    first, last = uniform[0].reward, uniform[max(uniform)].reward
    targets = [first + share * (last - first) for share in SHARES]

    def tokens(curve: Curve) -> list[float]:
        reached = ((p.tokens for p in curve.values() if p.reward >= target) for target in targets)
        return [*(next(found, math.inf) for found in reached), curve[max(curve)].tokens]

    names = [*(f"to {share:.0%} of the gain" for share in SHARES), "in all"]
    print(f"{title}, from a reward of {first:.3f}:")
    for arm, curve in curves.items():
        figures = zip(names, tokens(curve), tokens(uniform), strict=True)
        shown = (
            f"{name} {own:.0f} ({own / (base or math.nan):.2f})" for name, own, base in figures
        )
        print(f"  {arm} ends at {curve[max(curve)].reward:.3f}; {', '.join(shown)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--steps", type=int, default=120)
    add("--refill", action="store_true", help="turn on rollout.refill for both")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "rljob-benchmarks"))
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    prepare(options.folder / "curriculum")
    runs: list[dict[str, Curve]] = []
    for seed in options.seeds:
        runs.append({arm: read_curve(train(options, arm, seed)) for arm in ARMS})
        compare(f"seed {seed}", runs[-1])
    compare("the mean", {arm: mean_curve([run[arm] for run in runs]) for arm in ARMS})


if __name__ == "__main__":
    main()
