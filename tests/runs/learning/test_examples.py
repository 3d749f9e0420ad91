import shutil
from statistics import fmean

import pytest

from tests.engines import require_vllm
from tests.rig import lines
from tests.runs.helpers import Run
from tests.runs.learning.troubles import EXAMPLES

pytestmark = [pytest.mark.vllm, pytest.mark.soak]


def test_the_multi_turn_example_learns_both_of_its_turns(tmp_path):
    require_vllm()
    with Run(EXAMPLES / "multi-turn/job.yaml", tmp_path / "run") as run:
        run.ends(0)
    steps = lines(run.output / "metrics.jsonl")
    assert {step["rewards"]["environment/turns"] for step in steps} == {2}
    for turn in ("environment/last", "environment/first"):
        scores = [step["rewards"][turn] for step in steps]
        assert fmean(scores[:2]) < 0.3 and fmean(scores[-3:]) > 0.7, (turn, scores)
    # Before any update the trainer sees just what the sampler saw, unless the turns were misjoined.
    assert steps[0]["mismatchKL"] < 1e-4


@pytest.mark.timeout(1800)
def test_the_agent_example_learns_to_look_up_people_whom_it_has_never_seen(tmp_path):
    require_vllm()
    with Run(EXAMPLES / "agent/job.yaml", tmp_path / "run") as run:
        run.ends(0)
    before, after = map(lines, sorted(run.output.glob("evaluation/step-*-test.jsonl")))
    assert len(before) == len(after) == len(lines(EXAMPLES / "agent/test.jsonl"))
    assert fmean(one["reward"] for one in before) < 0.3
    assert fmean(one["reward"] for one in after) > 0.8
    assert {one["rewards"]["agent/calls"] for one in after if one["reward"]} == {2}
    steps = lines(run.output / "metrics.jsonl")
    assert {step["rewards"]["agent/samples"] for step in steps} == {1}  # the calls were joined
    assert steps[0]["mismatchKL"] < 1e-4


SHUFFLED = """
import csv, random, shapes

ROWS = list(csv.DictReader(open("shapes.csv")))
random.Random(0).shuffle(ROWS)

def draw(row):
    return shapes.draw(ROWS.pop())
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("shuffled", [False, True], ids=["own", "shuffled"])
def test_the_pictures_example_learns_only_from_each_rows_own_picture(tmp_path, shuffled):
    require_vllm()
    job = shutil.copytree(EXAMPLES / "pictures", tmp_path / "job") / "job.yaml"
    if shuffled:
        job.write_text(job.read_text().replace("shapes:draw", "shuffled:draw"))
        job.with_name("shuffled.py").write_text(SHUFFLED)
    with Run(job, tmp_path / "run") as run:
        run.ends(0)
    steps = lines(run.output / "metrics.jsonl")
    rewards = [step["reward"] for step in steps]  # each on pictures that it has not seen before
    assert fmean(rewards[:2]) < 0.4, rewards
    assert fmean(rewards[-4:]) < 0.4 if shuffled else fmean(rewards[-4:]) > 0.8, rewards
    assert steps[0]["mismatchKL"] < 1e-4
