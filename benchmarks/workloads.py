"""The jobs that `benchmarks.throughput` gives to both systems."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.models import build_model

REWARD = '''
def even(completion_ids, **_):
    """The share of even token ids: cheap, different for every sample, and learnable."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
'''


@dataclass(frozen=True)
class Workload:
    shape: str = "reference"
    config: dict[str, Any] = field(default_factory=dict)
    prompts: int = 32
    samples: int = 8
    prompt_tokens: tuple[int, int] = (256, 256)
    max_tokens: int = 256
    end_tokens: int = 1
    """How many token ids end a completion. A random model draws all ids about equally."""
    learning_rate: float = 1e-5
    steps: int = 6
    """Timed ones. A multiple of three, as batches finish in threes at the default staleness."""
    trl_micro_batch: int = 32

    @property
    def max_length(self) -> int:
        return self.prompt_tokens[1] + self.max_tokens


SMALL = {"num_hidden_layers": 4, "vocab_size": 1024, "eos_token_id": 1023}
WORKLOADS = {
    "reference": Workload(),
    "uneven": Workload(
        prompt_tokens=(64, 1024), max_tokens=2048, end_tokens=300, steps=3, trl_micro_batch=4
    ),
    "hybrid": Workload("hybrid"),
    "moe": Workload("moe", prompts=16),
    "moe-large": Workload("moe-large", prompts=16, steps=3),
    "learning": Workload(
        config=SMALL, prompts=8, prompt_tokens=(8, 8), max_tokens=16, learning_rate=1e-3, steps=99
    ),
}


def prepare(workload: Workload, folder: Path) -> None:
    """Write `model/`, `rows.jsonl` and `rewards.py`, unless they are there."""
    if (folder / "rewards.py").exists():
        return
    model = build_model(workload.shape, folder / "model", **workload.config)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    ends = list(range(vocabulary - workload.end_tokens, vocabulary))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    rng = random.Random(0)
    with (folder / "rows.jsonl").open("w") as rows:
        for _ in range(1024):
            ids = rng.choices(range(ends[0]), k=rng.randint(*workload.prompt_tokens))
            rows.write(json.dumps({"prompt": " ".join(f"t{token}" for token in ids)}) + "\n")
    (folder / "rewards.py").write_text(REWARD)
