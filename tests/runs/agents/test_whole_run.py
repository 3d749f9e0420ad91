"""`rljob run` with an agent, on a dense model and on a mixture of experts."""

import pytest

from tests.cli.helpers import rljob
from tests.engines import require_vllm
from tests.rig import lines
from tests.runs.agents.helpers import (
    STEPS,
    assert_trained,
    assert_whole_exchange,
    job_settings,
    write_code,
)
from tests.runs.agents.policy import tool_caller
from tests.runs.helpers import Run, write_job

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("replay", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_an_agent_is_trained_and_evaluated(tmp_path, replay):
    require_vllm()
    model = tool_caller(tmp_path / "model", "qwen3_moe" if replay else "qwen3", num_hidden_layers=2)
    job = write_job(
        tmp_path / "job",
        model,
        **job_settings(model),
        agent={"function": "tool_loop:solve"},
        routerReplay={"enabled": replay},
        evaluation={"everySteps": STEPS, "datasets": [{"name": "all"}]},
    )
    write_code(job.parent)
    with Run(job, tmp_path / "run") as run:
        run.ends(0)

    assert_trained(run.output)
    if replay:
        for line in lines(run.output / "metrics.jsonl"):
            assert line["routingUnrecorded"] == 0
            assert line["routingAgreement"] > 0.99
    for step in (0, STEPS):
        samples = lines(run.output / f"evaluation/step-{step:06}-all.jsonl")
        assert [(one["row"], one["version"]) for one in samples] == [
            (row, step) for row in range(4)
        ]
        for sample in samples:
            assert_whole_exchange(sample)
    assert "tool (double): " in rljob("samples", run.output)
