"""Times the learner alone, on made-up data: `python -m benchmarks.update WORKLOAD ...`."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.models import SHAPES, build_model
from rljob.algorithms.policy_gradient import datum
from rljob.api.spec import Spec
from rljob.coordinator.checks import mismatch
from rljob.core.learner import PEAK_MEMORY, Update
from rljob.core.types import Datum, Sample
from rljob.learner.learner import TorchLearner
from rljob.learner.model.head import Scores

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


def timed_update(
    learner: TorchLearner, spec: Spec, step: int, groups: Sequence[list[Datum]]
) -> tuple[Update, float]:
    began = time.perf_counter()
    for group in groups:
        learner.accumulate(group)
    update = learner.update(spec.training, step, last=True)
    assert update.applied
    return update, seconds_since(began)


def seconds_since(began: float) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def without_entropy(learner: TorchLearner) -> contextlib.AbstractContextManager[object]:
    """Have the head compute no entropy, which no job can ask for. The metric is then 0."""
    scores = learner.forward.scores

    def plain(*given: Any, **_: Any) -> Scores:
        logprobs = scores(*given).logprobs
        return Scores(logprobs, torch.zeros_like(logprobs))

    return mock.patch.object(learner.forward, "scores", plain)


def metrics_cost(learner: TorchLearner, spec: Spec, workload: Workload) -> dict[str, float]:
    """What measuring `entropy` adds to an update, and how long the pass for `samplerKL` takes.

    Each batch is trained on with entropy and without, and the two take turns to go first.
    """
    random = np.random.default_rng(1)
    short = {"completion": (mismatch.TOKENS, mismatch.TOKENS), "mean_completion": None}
    fresh = make_group(replace(workload, group_size=mismatch.COMPLETIONS, **short), random)
    shares, passes, peaks = [], [], {}
    for step in range(1, spec.training.steps + 1):
        groups, seconds = [make_group(workload, random) for _ in range(workload.groups)], {}
        began = time.perf_counter()
        learner.measure(fresh)
        passes.append(seconds_since(began))
        for entropy in (True, False) if step % 2 else (False, True):
            with contextlib.nullcontext() if entropy else without_entropy(learner):
                update, seconds[entropy] = timed_update(learner, spec, step, groups)
            peaks[entropy] = update.metrics.get(PEAK_MEMORY, 0)
        shares.append(seconds[True] / seconds[False] - 1)
    return {
        "entropyAddedShare": round(statistics.median(shares[1:]), 4),
        "entropyAddedGiB": round(peaks[True] - peaks[False], 3),
        "samplerKLSeconds": round(statistics.median(passes[1:]), 3),
    }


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
        update, seconds = timed_update(learner, spec, step, groups)
        updated = time.perf_counter()
        export = learner.policy.serialise(None)
        exported = time.perf_counter()
        (file,) = export.write(options.models).files
        updates.append(seconds)
        rates.append(update.tokens / seconds)
        exports.append(exported - updated)
        writes.append(time.perf_counter() - exported)
        file.path.unlink()
        del export  # so that the next one can reuse its memory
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
        "peakMemoryGiB": round(update.metrics.get(PEAK_MEMORY, 0), 1),
        **(metrics_cost(learner, spec, workload) if options.metrics else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=5, help="timed, after one that is not")
    parser.add_argument("--mode", choices=["compiled", "packed", "alone"])
    parser.add_argument("--profile", action="store_true", help="list one more update's kernels")
    parser.add_argument("--metrics", action="store_true", help="also time entropy and samplerKL")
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
