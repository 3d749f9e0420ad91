"""`rljob run` names what is wrong, with the right exit code."""

import fcntl
import json
import os

import pytest

from rljob.api.errors import JobError
from rljob.api.manifest import load
from rljob.local.placement import place
from tests.models import tiny_model
from tests.runs.helpers import Run, write_job


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def with_engine(folder, script="exec sleep 600"):
    """The engine here is a shell script, as none of these runs gets as far as generating."""
    (vllm := folder / "vllm").write_text(f"#!/bin/sh\n{script}\n")
    vllm.chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def run(tmp_path, model):
    def run(code, engine="exec sleep 600", **changes):
        job = write_job(tmp_path / "job", model, **changes)
        with Run(job, tmp_path / "out", with_engine(tmp_path, engine)) as started:
            text = started.ends(code)
        assert "Traceback" not in text
        return text

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"training": {"steps": -1}}, "spec.training.steps"),
        ({"training": {"steps": 0}}, "training.steps must be at least 1, unless"),
        ({"trainer": {"gpus": 1}}, "this computer has 0"),
        ({"lora": {"targetModules": ["qproj"]}}, "qproj"),
        ({"dataset": {"source": "absent.jsonl"}}, "absent.jsonl"),
        ({"rewards": [{"name": "r", "function": "rewards:absent"}]}, "absent"),
        ({"routerReplay": {"enabled": True}}, "dense"),
    ],
)
def test_bad_input_exits_with_2(run, changes, named):
    assert named in run(2, **changes)


@pytest.mark.slow
def test_an_engine_that_dies_at_start_is_quoted(run, tmp_path):
    text = run(1, engine="echo 'ValueError: No available memory for the cache blocks'; exit 1")
    assert "No available memory" in text and "Suspended" not in text
    status = json.loads((tmp_path / "out/status.json").read_text())
    assert status["phase"] == "Failed"
    assert "No available memory" in status["message"]


@pytest.mark.slow
def test_a_folder_that_is_in_use_or_holds_other_things_is_left_alone(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").touch()
    assert "not a run" in run(2)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["thesis.tex"]
    with (tmp_path / "out/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another run" in run(2)


@pytest.mark.slow
def test_a_second_run_in_another_folder_is_no_conflict(tmp_path, model):
    """An engine starts only once its sidecar has reached its own coordinator."""
    environment = with_engine(tmp_path, "echo started; exec sleep 600")
    job = write_job(tmp_path / "job", model)
    with Run(job, tmp_path / "a", environment) as a, Run(job, tmp_path / "b", environment) as b:
        for one in (a, b):
            one.says("started", log="inference-0-vllm.log")
        assert a.process.poll() is None


def test_processes_get_gpus_of_their_own_or_share_the_only_one(tmp_path):
    gpus = {"inference": {"gpus": 1, "replicas": 2}, "trainer": {"gpus": 1}}
    spec = load(write_job(tmp_path, "/model", **gpus)).spec

    def devices(placement):
        return [env["CUDA_VISIBLE_DEVICES"] for env in (placement.trainer, *placement.replicas)]

    apart, shared = place(spec, ["4", "5", "6", "7"], 8), place(spec, ["3"], 8)
    assert (devices(apart), apart.spec.shared_gpu) == (["4", "5", "6"], None)
    assert (devices(shared), shared.spec.shared_gpu.mode) == (["3"] * 3, "TimeSlicing")
    with pytest.raises(JobError, match="asks for 3 GPUs, and this computer has 2"):
        place(spec, ["0", "1"], 8)
