"""The jobs that `benchmarks.throughput` gives to both systems."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.models import SHAPES, build_model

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
    full_weights: bool = False
    learning_rate: float = 1e-5
    steps: int = 6
    """Timed ones. A multiple of three, as batches finish in threes at the default staleness."""
    cache_gib: float = 28
    """The size of vLLM's KV cache."""
    trl_micro_batch: int = 32
    """The samples in a micro-batch of TRL's synchronous trainer."""
    trl_token_budget: int = 20_480
    """The most tokens in a micro-batch of its asynchronous one. That fits even if not compiled."""

    @property
    def max_length(self) -> int:
        return self.prompt_tokens[1] + self.max_tokens

    @property
    def mean_prompt(self) -> float:
        return sum(self.prompt_tokens) / 2

    @property
    def mean_completion(self) -> float:
        return sum(length * share for length, share in self.completion_lengths().items())

    def completion_lengths(self) -> dict[int, float]:
        """Each length of a completion, with its probability."""
        ends = self.end_tokens / (SHAPES[self.shape] | self.config)["vocab_size"]
        ended = {length: (1 - ends) ** (length - 1) * ends for length in range(1, self.max_tokens)}
        return ended | {self.max_tokens: (1 - ends) ** (self.max_tokens - 1)}


SMALL = {"num_hidden_layers": 4, "vocab_size": 1024, "eos_token_id": 1023}
WORKLOADS = {
    "reference": Workload(),
    "uneven": Workload(
        prompt_tokens=(64, 1024), max_tokens=2048, end_tokens=300, cache_gib=44, trl_micro_batch=8
    ),
    "4b": Workload(
        "4b",
        prompts=16,
        prompt_tokens=(128, 640),
        max_tokens=2048,
        end_tokens=120,
        cache_gib=50,
        trl_micro_batch=2,
        trl_token_budget=8192,
    ),
    "full": Workload(
        "1.7b", full_weights=True, learning_rate=1e-6, trl_micro_batch=16, trl_token_budget=16_384
    ),
    "full-long": Workload(
        "1.7b",
        prompts=16,
        prompt_tokens=(128, 640),
        max_tokens=2048,
        end_tokens=120,
        full_weights=True,
        learning_rate=1e-6,
        cache_gib=40,
        trl_micro_batch=4,
        trl_token_budget=16_384,
    ),
    "hybrid": Workload("hybrid", cache_gib=12),
    "moe": Workload("moe", prompts=16, cache_gib=4),
    "moe-large": Workload("moe-large", prompts=16, steps=3, cache_gib=8),
    "learning": Workload(
        config=SMALL,
        prompts=8,
        prompt_tokens=(8, 8),
        max_tokens=16,
        learning_rate=1e-3,
        steps=198,
        cache_gib=2,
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
