"""Times the learner alone, on made-up data: `python -m benchmarks.update WORKLOAD ...`."""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.models import SHAPES, build_model
from rljob.algorithms.policy_gradient import datum
from rljob.api.spec import Spec
from rljob.core.types import Datum, Sample
from rljob.learner.learner import TorchLearner

MOST_MEMORY = 69 * 2**30
"""What torch may take, on a GPU of any size. With CUDA's own, that is 70 GiB."""


@dataclass(frozen=True)
class Workload:
    shape: str
    groups: int = 32
    group_size: int = 8
    prompt: tuple[int, int] = (256, 256)
    completion: tuple[int, int] = (256, 256)
    replay: bool = False
    experts: bool = False
    mean_completion: int | None = None
    """If set, a completion ends at random after so many tokens on average, or is cut."""


WORKLOADS = {
    "reference": Workload("reference"),
    "uneven": Workload("reference", prompt=(64, 1024), completion=(32, 2048)),
    "4b": Workload("4b", groups=16, prompt=(128, 640), completion=(1, 2048), mean_completion=1266),
    "8b": Workload("8b", groups=1, group_size=4, completion=(7936, 7936)),
    "hybrid": Workload("hybrid"),
    "moe": Workload("moe"),
    "moe-replay": Workload("moe", replay=True),
    "moe-experts": Workload("moe", replay=True, experts=True),
}


def make_group(workload: Workload, random: np.random.Generator) -> list[Datum]:
    config = SHAPES[workload.shape]

    def draw(lengths: tuple[int, int], mean: int | None = None) -> np.ndarray[Any, Any]:
        if mean:
            length = min(random.geometric(1 / mean), lengths[1])
        else:
            length = random.integers(*lengths, endpoint=True)
        return random.integers(config["vocab_size"], size=length, dtype=np.int32)

    def route(rows: int) -> np.ndarray[Any, Any]:
        scores = random.random((rows, config["num_hidden_layers"], config["num_experts"]))
        return scores.argsort()[..., : config["num_experts_per_tok"]].astype(np.uint8)

    prompt = draw(workload.prompt)
    prompt_routing = route(len(prompt)) if workload.replay else None
    data = []
    for _ in range(workload.group_size):
        tokens = np.concatenate([prompt, draw(workload.completion, workload.mean_completion)])
        trained = np.arange(len(tokens)) >= len(prompt)
        logprobs = (trained * -np.log(config["vocab_size"])).astype(np.float32)
        sample = datum(Sample(tokens, trained, logprobs), random.normal())
        if prompt_routing is not None:
            routing = np.concatenate([prompt_routing, route(trained.sum() - 1)])
            sample = replace(sample, routing=routing)
        data.append(sample)
    return data


def measure(workload: Workload, options: argparse.Namespace) -> dict[str, Any]:
    model = build_model(workload.shape, options.models / workload.shape)
    spec = Spec.model_validate(
        {
            "model": {"name": str(model.absolute())},
            "lora": {"experts": workload.experts},
            "dataset": {"source": "unused.jsonl"},
            "rewards": [{"name": "unused", "function": "unused:reward"}],
            "training": {"steps": options.steps + 1},
            "trainer": {"gpus": int(torch.cuda.is_available())},
        }
    )
    learner = TorchLearner(options.mode)
    began = time.perf_counter()
    learner.start(spec, None, None)
    starting = time.perf_counter() - began
    random = np.random.default_rng(0)
    updates, rates, exports, writes = [], [], [], []
    for step in range(1, options.steps + 2):
        groups = [make_group(workload, random) for _ in range(workload.groups)]
        began = time.perf_counter()
        for group in groups:
            learner.accumulate(group)
        update = learner.update(spec.training, step, last=True)
        if spec.trainer.gpus:
            torch.cuda.synchronize()
        updated = time.perf_counter()
        export = learner.policy.serialise(None)
        exported = time.perf_counter()
        (file,) = export.write(options.models).files
        updates.append(updated - began)
        rates.append(update.tokens / updates[-1])
        exports.append(exported - updated)
        writes.append(time.perf_counter() - exported)
        file.path.unlink()
        del export  # so that the next one can reuse its memory
        assert update.applied
    if options.profile:
        with torch.profiler.profile() as profile:
            learner.accumulate([datum for group in groups for datum in group])
            learner.update(spec.training, options.steps + 1, last=True)
        order = "self_device_time_total" if spec.trainer.gpus else "self_cpu_time_total"
        print(profile.key_averages().table(order, row_limit=40, max_name_column_width=80))
    longest = workload.prompt[1] + workload.completion[1]
    return {
        "mode": learner.forward.mode,
        "slowBecause": learner.forward.status.slow_because,
        "microBatchTokens": learner.gradient.budget,
        "recomputedLayers": learner.gradient.activations.recomputed(longest),
        "trainedTokens": update.tokens,
        "startSeconds": round(starting, 1),
        "updateSeconds": round(statistics.median(updates[1:]), 3),
        "tokensPerSecond": round(statistics.median(rates[1:])),
        "exportSeconds": round(statistics.median(exports[1:]), 3),
        "hashAndWriteSeconds": round(statistics.median(writes[1:]), 3),
        "adapterMB": round(file.size / 1e6, 1),
        "peakMemoryGiB": round(update.metrics.get("peakMemoryGiB", 0), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=5, help="timed, after one that is not")
    parser.add_argument("--mode", choices=["compiled", "packed", "alone"])
    parser.add_argument("--profile", action="store_true", help="list one more update's kernels")
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir(), "rljob-models"))
    options = parser.parse_args()
    if torch.cuda.is_available():
        whole = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, MOST_MEMORY / whole))
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", torch.__version__)
    for name in options.workloads:
        print(name, json.dumps(measure(WORKLOADS[name], options)), flush=True)


if __name__ == "__main__":
    main()
