"""What keeps `benchmarks.throughput` fair, and the GPU free afterwards."""

import itertools
import random
import sys
from collections import defaultdict
from statistics import fmean

import numpy as np
import psutil
import pytest
from trl.trainer.async_grpo_trainer import TokenBudgetBatcher

from benchmarks.models import SHAPES
from benchmarks.throughput import checkpoint_cost, delivery, read_history, run, timed_steps
from benchmarks.trl_async import micro_batches
from benchmarks.workloads import WORKLOADS

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]
LEAVES_A_CHILD = f"""
import subprocess, time
print(subprocess.Popen({SLEEP}, start_new_session=True).pid, flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("caps", "timed"),
    [
        pytest.param([384] * 5, None, id="too few"),
        pytest.param([384] * 9, slice(3, 6), id="steady"),
        pytest.param([384, 268, 187, 187, 187, 187], slice(3, 6), id="cut in the warm-up"),
        pytest.param([135, 135, 169, 169, 212, 265, 265, 332], None, id="still rising"),
        pytest.param([384, 384, 384, 268, 268, 187, 187], None, id="still falling"),
        pytest.param([384, 187, 234, 293, 367, 384, 384, 384, 384], slice(6, 9), id="recovers"),
        pytest.param([384, 268, 268, 335, 234, 293], slice(3, 6), id="swings"),
    ],
)
def test_steps_are_timed_only_once_the_concurrency_has_settled(caps, timed):
    history = [{"concurrencyCap": cap, "reward": 0.5} for cap in caps]
    assert timed_steps(history, warm_up=3, count=3) == timed


def test_a_system_without_a_cap_is_timed_after_its_warm_up():
    assert timed_steps([{"reward": 0.5}] * 11, warm_up=3, count=6) == slice(3, 9)


def test_a_run_that_has_learnt_its_task_ends_there():
    history = [{"reward": reward} for reward in (0.5, 0.6, 0.7, 0.8, 0.95, 1)]
    assert timed_steps(history[:4], warm_up=3, count=99) is None
    assert timed_steps(history, warm_up=3, count=99) == slice(3, 5)


def test_a_line_that_is_being_written_is_not_read(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"tokens": 1}\n{"tok')
    assert read_history(tmp_path) == [{"tokens": 1}]


def test_a_version_that_no_replica_served_has_a_patch_and_no_pause():
    steps = [(90, 3.0), (20, None), (30, 1.0), (10, 1.5), (10, None)]
    history = [{"patchBytes": size, "pauseSeconds": pause} for size, pause in steps]
    assert delivery(history, model_bytes=1000) == {
        **{"medianPatchShare": 0.02, "largestPatchShare": 0.09, "steps": 5},
        **{"medianPauseSeconds": 1.5, "largestPauseSeconds": 3.0, "swaps": 3},
    }


def test_a_checkpoint_is_not_charged_for_the_waves_or_the_start():
    seconds = [60, 1, 1, *[9, 1, 1] * 2, 9, 4, 2, 9, 1, 1, 9]
    history = [{"stepSeconds": one, "time": step} for step, one in enumerate(seconds, 1)]
    cost = checkpoint_cost(history, stored=17)
    assert cost == {"checkpointAddedSeconds": 4, "checkpointStoredSeconds": 7}


@pytest.mark.parametrize("name", ["reference", "uneven", "4b", "full", "learning"])
def test_a_step_of_trl_holds_as_many_samples_as_ours(name):
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    ends = workload.end_tokens / (SHAPES[workload.shape] | workload.config)["vocab_size"]

    def samples():
        for group in itertools.count():
            prompt = rng.integers(10**6, size=random.Random(group).randint(*workload.prompt_tokens))
            for length in rng.geometric(ends, workload.samples).clip(max=workload.max_tokens):
                tokens = np.concatenate([prompt, rng.integers(10**6, size=length)])
                mask = np.arange(len(tokens)) >= len(prompt)
                yield {"input_ids": tokens, "completion_mask": mask, "group_id": group}

    count, budget = micro_batches(workload)
    batches = itertools.islice(
        TokenBudgetBatcher(samples(), 1, budget, defaultdict(list)), 30 * count
    )
    held = count * fmean(len(row.samples) for (row,) in batches)
    assert held == pytest.approx(workload.prompts * workload.samples, rel=0.03)
    assert budget <= workload.trl_token_budget


@pytest.fixture
def idle_gpu(monkeypatch):
    for reading in ("device_memory_used", "utilization"):
        monkeypatch.setattr(f"torch.cuda.{reading}", lambda: 0)


def test_a_server_that_dies_ends_the_run_with_its_log(tmp_path, idle_gpu):
    server = [sys.executable, "-c", "raise SystemExit('no room for the cache')"]
    with pytest.raises(SystemExit, match=r"(?s)run\.vllm\.log ends:.*no room for the cache"):
        run(SLEEP, tmp_path / "run.log", server=server)
    assert SLEEP not in [child.cmdline() for child in psutil.Process().children()]


def test_a_run_that_is_done_leaves_no_process(tmp_path, idle_gpu):
    log, children = tmp_path / "run.log", []

    def done():
        children.extend(map(int, log.read_text().split()))
        return len(children) > 1  # so a reading has seen it

    run([sys.executable, "-c", LEAVES_A_CHILD], log, done=done)
    assert not psutil.pid_exists(children[0])
