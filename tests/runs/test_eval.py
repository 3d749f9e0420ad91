"""`rljob eval` and `rljob continue` on local runs, with real vLLM and the real learner."""

import json
import shutil

import pytest

from tests.cli.helpers import Program
from tests.engines import require_vllm
from tests.models import tiny_model
from tests.rig import lines
from tests.runs.helpers import Run, write_job

pytestmark = [pytest.mark.vllm, pytest.mark.soak]

REWARD = """
def high(completion_ids, **_):
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]
"""
"""Any other token gives another figure."""


def finished_run(folder, **training):
    require_vllm()
    sets = [{"name": "test", "source": "rows.jsonl", "samplesPerPrompt": 2, "temperature": 0.7}]
    job = write_job(
        folder / "job",
        tiny_model(folder / "model"),
        training={"steps": 4} | training,
        evaluation={"everySteps": 2, "datasets": sets},
    )
    (job.parent / "rewards.py").write_text(REWARD)
    with Run(job, folder / "run") as run:
        run.ends(0)
    shutil.rmtree(job.parent)  # the run has its own copy
    return run.output


def rljob(*arguments):
    with Program(*arguments) as program:
        return program.ends(0)


def measured(run, step):
    return json.loads((run / f"evaluation/step-{step:06}.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("weights", ["LoRA", "Full"])
def test_eval_measures_what_the_run_did_at_that_step(tmp_path, weights):
    run = finished_run(tmp_path, weights=weights, learningRate=0.01)
    before, rewards = contents(run), set()
    for checkpoint, step in ("2", 2), ("base", 0):
        said = rljob("eval", run, "--checkpoint", checkpoint, "--name", checkpoint, "--json")
        (result,), own = json.loads(said[said.index("{") :])["results"], tmp_path / checkpoint
        assert measured(own, step) == measured(run, step)
        samples = f"evaluation/step-{step:06}-test.jsonl"
        assert lines(own / samples) == lines(run / samples)
        assert not (own / "checkpoints").exists()
        rewards.add(result["reward"])
    assert len(rewards | {measured(run, 4)[0]["reward"]}) == 3
    served = lines(run / "metrics.jsonl")[1]["adapter"]
    assert f"evaluating {served}." in (tmp_path / "2/logs/trainer.log").read_text()
    assert contents(run) == before


@pytest.mark.timeout(1800)
def test_continuing_in_place_and_from_an_earlier_step_ends_alike(tmp_path):
    run = finished_run(tmp_path)
    assert "from step 4 to step 5" in rljob("continue", run, "--steps=+1")
    assert "from step 2 to step 5" in rljob("continue", run, "--checkpoint=2")
    branch = tmp_path / "run-to-5"
    rewards = [[line["reward"] for line in lines(one / "metrics.jsonl")] for one in (run, branch)]
    assert len(rewards[0]) == 5 and rewards[0] == rewards[1]
    for step in (0, 2, 4, 5):
        assert measured(branch, step) == measured(run, step)
