"""A whole local run against the server that `openenv init` writes, which holds one session."""

import json
import re

import pytest

from tests.engines import require_vllm
from tests.models import tiny_model
from tests.openenv.server import OpenEnvServer
from tests.rig import lines
from tests.runs.helpers import Run, write_job

pytestmark = [pytest.mark.vllm, pytest.mark.soak]


def test_a_model_trains_against_an_openenv_server(tmp_path):
    require_vllm()
    with OpenEnvServer(tmp_path) as server:
        job = write_job(
            tmp_path / "job",
            tiny_model(tmp_path / "model", "qwen3"),
            model={"maxLength": 160},
            rewards=[],
            environment={"url": server.url("echo"), "maxTurns": 2},
            evaluation={"datasets": [{"name": "test", "maxPrompts": 2}]},
            output={"saveRollouts": True},
        )
        with Run(job, tmp_path / "run") as run:
            run.ends(0)
    steps = lines(run.output / "metrics.jsonl")
    assert len(steps) == 3
    for step in steps:
        assert step["mismatchKL"] < 1e-6 < step["gradNorm"]
    samples = [one for file in (run.output / "rollouts").iterdir() for one in lines(file)]
    assert len(samples) == 3 * 2 * 4
    for sample in samples:  # the server pays 0.1 a character
        lengths = re.findall(r"message_length: (\d)", sample["completion"])
        assert sample["reward"] == pytest.approx(sum(map(int, lengths)) / 10)
    (evaluated,) = json.loads((run.output / "status.json").read_text())["evaluation"]
    assert (evaluated["step"], evaluated["prompts"], evaluated["unscored"]) == (3, 2, 0)
