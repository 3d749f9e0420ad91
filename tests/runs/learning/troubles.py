"""The quickstart, changed in ways that make its learning go wrong."""

import shutil
from pathlib import Path

import yaml

from tests.rig import lines, merge
from tests.task.helpers import write

EXAMPLES = Path(__file__).parents[3] / "examples"
REWARDS = """
    def letters(completions, **_):
        return [sum(map(str.isalpha, text)) / max(1, len(text)) for text in completions]

    def long(completion_ids, **_):
        return [len(ids) / 32 for ids in completion_ids]
"""
TROUBLES = {
    # Too large a step settles on one answer for every prompt.
    "EntropyCollapsed": {"training": {"steps": 20, "learningRate": 0.008}},
    # Every training row has the answer 7, and the held-out rows have any.
    "HeldOutNotRising": {
        "dataset": {"source": "sevens.jsonl"},
        "training": {"steps": 16, "learningRate": 0.002},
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
    "LengthLimitReached": {
        "model": {"maxLength": 96},
        "dataset": {"source": "sums.jsonl", "format": "Chat", "systemPrompt": "Be brief."},
        "rewards": [{"name": "long", "function": "rewards:long"}],
        "rollout": {"promptsPerStep": 2, "maxTokens": 32},
        "training": {"steps": 14, "learningRate": 0.002},
        "sync": {"maxStaleness": 0},
    },
    # The learning rate climbs until the model breaks.
    "GradientExploding": {
        "rewards": [{"name": "letters", "function": "rewards:letters"}],
        "training": {
            "steps": 24,
            "learningRate": 0.1,
            "warmupSteps": 200,
            "loss": {"name": "CISPO", "entropyCoefficient": 0.1},
        },
    },
    "MismatchExploding": {
        "training": {"steps": 16, "learningRate": 0.03},
        "sync": {"maxStaleness": 4},
    },
}


def example(name, folder, /, **changes):
    """The manifest of a copy of an example, with changes to its spec."""
    manifest = shutil.copytree(EXAMPLES / name, folder) / "job.yaml"
    manifest.write_text(
        yaml.safe_dump(merge(yaml.safe_load(manifest.read_text()), {"spec": changes}))
    )
    return manifest


def troubled(reason, folder):
    manifest = example("quickstart", folder, inference={"replicas": 1}, **TROUBLES[reason])
    train = lines(folder / "train.jsonl")
    files = {
        "rewards.py": REWARDS,
        "sevens.jsonl": [row | {"answer": "7"} for row in train],
        "sums.jsonl": [{"prompt": f"What is {n} plus {n % 7}?"} for n in range(40)],
    }
    write(folder, files)
    return manifest
