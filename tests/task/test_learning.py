from pathlib import Path
from statistics import fmean

import pytest

from tests.engines import require_vllm
from tests.rig import lines
from tests.runs.helpers import Run

pytestmark = [pytest.mark.vllm, pytest.mark.soak]


def test_the_multi_turn_example_learns_both_of_its_turns(tmp_path):
    require_vllm()
    with Run(Path(__file__).parents[2] / "examples/multi-turn/job.yaml", tmp_path / "run") as run:
        run.ends(0)
    steps = lines(run.output / "metrics.jsonl")
    assert {step["rewards"]["environment/turns"] for step in steps} == {2}
    for turn in ("environment/last", "environment/first"):
        scores = [step["rewards"][turn] for step in steps]
        assert fmean(scores[:2]) < 0.3 and fmean(scores[-3:]) > 0.7, (turn, scores)
    # Before any update the trainer sees just what the sampler saw, unless the turns were misjoined.
    assert steps[0]["mismatchKL"] < 1e-4
