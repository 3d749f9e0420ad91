"""`rljob run` with two ranks: the real coordinator, driver, ranks and vLLM."""

import json
import time

import pytest

from tests.engines import require_vllm
from tests.rig import lines
from tests.runs.helpers import Run, write_job

pytestmark = pytest.mark.vllm
STEPS = 12


def test_two_sharded_ranks_train_and_resume_after_one_is_killed(tmp_path, model_of):
    require_vllm()
    settings = {
        "trainer": {"replicas": 2, "shardModel": True},
        "routerReplay": {"enabled": True},
        "training": {"steps": STEPS},
        "checkpoint": {"everySteps": 2},
    }
    job = write_job(tmp_path / "job", model_of("qwen3_moe"), **settings)
    with Run(job, tmp_path / "run") as run:
        run.reaches(4)
        ranks = run.children("rljob.learner.distributed.local_rank")
        assert len(ranks) == 2
        max(ranks, key=lambda rank: rank.pid).kill()
        run.reaches(STEPS - 1)
        ranks += run.children("rljob.learner.distributed.local_rank")
        assert "rank 1 of 2 was lost: killed by SIGKILL" in run.ends(0)

    while any(rank.is_running() and rank.status() != "zombie" for rank in ranks):
        time.sleep(0.02)
    status = json.loads((run.output / "status.json").read_text())
    assert (status["phase"], status["attempt"]) == ("Succeeded", 2)
    metrics = lines(run.output / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    # The sampler has rank 0's weights, and the mismatch is measured on both ranks.
    assert max(line["mismatchKL"] for line in metrics) < 1e-6 < metrics[0]["gradNorm"]
    assert min(line["routingAgreement"] for line in metrics) > 0.99
