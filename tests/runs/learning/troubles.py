"""The quickstart, changed in ways that make its learning go wrong."""

import random
import shutil
from pathlib import Path

import yaml

from tests.models import tiny_model
from tests.rig import lines, merge
from tests.task.helpers import write

EXAMPLES = Path(__file__).parents[3] / "examples"
REWARDS = """
    def letters(completions, **_):
        return [sum(map(str.isalpha, text)) / max(1, len(text)) for text in completions]

    def long(completion_ids, **_):
        return [len(ids) / 32 for ids in completion_ids]

    def unbounded(completion_ids, **_):
        return [4.0 ** sum(token >= 128 for token in ids) for ids in completion_ids]
"""
TINY = ("LengthLimitReached", "GradientExploding")
"""These sample many tokens, so they have a tiny model."""
TROUBLES = {
    # The answers cannot be known, so the policy settles on the commonest.
    "EntropyCollapsed": {
        "dataset": {"source": "guesses.jsonl"},
        "training": {"steps": 30, "learningRate": 0.001},
        "sync": {"maxStaleness": 0},
    },
    # Every training row has the answer 7, and the held-out rows have any.
    "HeldOutNotRising": {
        "dataset": {"source": "sevens.jsonl"},
        "training": {"steps": 20, "learningRate": 0.002},
        "evaluation": {"everySteps": 4, "datasets": [{"name": "test", "source": "test.jsonl"}]},
    },
    # Words pay better than the digit that is asked for.
    "RewardGamed": {
        "rewards": [
            {"name": "digit", "builtin": "regex", "args": {"pattern": r"\d"}},
            {"name": "letters", "function": "rewards:letters", "weight": 3},
        ],
        "training": {"steps": 16},
    },
    # A model that has been taught short answers is paid by the token.
    "LengthLimitReached": {
        "lora": {"targetModules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]},
        "warmStart": {"dataset": {"source": "short.jsonl"}, "steps": 60, "learningRate": 0.01},
        "rewards": [{"name": "long", "function": "rewards:long"}],
        "rollout": {"promptsPerStep": 2, "maxTokens": 32},
        "training": {"steps": 30, "learningRate": 0.003},
        "sync": {"maxStaleness": 0},
    },
    # The reward has no bound, and nothing scales the advantages.
    "GradientExploding": {
        "rewards": [{"name": "unbounded", "function": "rewards:unbounded"}],
        "rollout": {"promptsPerStep": 2, "maxTokens": 16},
        "training": {"steps": 60, "learningRate": 0.01},
        "sync": {"maxStaleness": 0},
    },
    # Large steps, on samples that are several steps old.
    "MismatchExploding": {
        "training": {"steps": 12, "learningRate": 0.03},
        "sync": {"maxStaleness": 4},
    },
}


def example(name, folder, /, **changes):
    """The manifest of a copy of an example, with changes to its spec."""
    manifest = shutil.copytree(EXAMPLES / name, folder) / "job.yaml"
    job = merge(yaml.safe_load(manifest.read_text()), {"spec": changes})
    manifest.write_text(yaml.safe_dump(job))
    return manifest


def troubled(reason, folder):
    changes = TROUBLES[reason] | {"inference": {"replicas": 1}}
    if reason in TINY:
        changes["model"] = {"name": str(tiny_model(folder.with_name(f"{folder.name}-model")))}
    manifest = example("quickstart", folder, **changes)
    rows, chance = lines(folder / "train.jsonl"), random.Random(0)
    files = {
        "rewards.py": REWARDS,
        "sevens.jsonl": [row | {"answer": "7"} for row in rows],
        "guesses.jsonl": [row | {"answer": chance.choice("111234")} for row in rows],
        "short.jsonl": [
            {"prompt": row["prompt"], "completion": "a" * chance.randint(1, 6)} for row in rows
        ],
    }
    write(folder, files)
    return manifest
