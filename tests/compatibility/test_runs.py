"""Run folders that the release wrote, in the hands of today's commands and trainer."""

import fcntl
import json
import re
import shutil

import pytest
from numpy.testing import assert_equal
from safetensors.numpy import load_file

from tests.compatibility import runs
from tests.compatibility.common import RELEASED, lines, lost, recorded
from tests.compatibility.runs import STEPS, STOPPED_AT
from tests.engines import require_vllm

STOPPED, FINISHED = RELEASED / "stopped", RELEASED / "finished"
CHECKPOINT = STOPPED / "checkpoints/step-000003-attempt-1"
WEIGHTS = "adapter_model.safetensors"
TRAINER = recorded("trainer")


@pytest.fixture
def desk(short_path):
    desk = runs.Desk(short_path)
    desk.copy("stopped"), desk.copy("finished")
    return desk


def output(desk, *words):
    result = desk.rljob(*words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("words", "adapter"),
    [
        (["finished"], FINISHED / "adapter"),
        (["stopped", "--checkpoint=best"], CHECKPOINT / "adapter"),
    ],
)
def test_export_gives_the_stored_adapter(desk, words, adapter):
    output(desk, "export", *words, "-o", "exported")
    for name in (WEIGHTS, "adapter_config.json"):
        assert (desk.folder / "exported" / name).read_bytes() == (adapter / name).read_bytes()


def test_the_report_and_the_samples_show_the_stored_run(desk):
    output(desk, "report", "stopped", "-o", "report.html")
    page, listing = (desk.folder / "report.html").read_text(), output(desk, "samples", "stopped")
    prompts = {sample["prompt"] for sample in lines(STOPPED / "samples.jsonl")}
    for text in (page, listing):
        assert (shown := set(re.findall(r"Row \d+:", text)))
        assert all(any(row in prompt for prompt in prompts) for row in shown)
    status = read(STOPPED / "status.json")
    assert "<svg" in page and "example/tiny" in page and "Suspended" in page
    assert f"{status['evaluation'][0]['reward']:.3g}" in page


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("wait finished", 0),
        ("wait stopped", 1),
        ("export stopped", 1),
        ("export stopped --checkpoint=2", 2),
        ("validate missing.yaml", 2),
    ],
)
def test_exit_codes(desk, command, code):
    result = desk.rljob(*command.split())
    assert result.returncode == code, result.stderr
    assert result.stderr.startswith("error: ") == bool(code)


def test_waiting_too_long_for_a_run_that_holds_its_lock_exits_with_124(desk):
    run = desk.folder / "stopped"
    (run / "status.json").write_text(json.dumps(read(run / "status.json") | {"phase": "Running"}))
    with (run / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert desk.rljob("wait", "stopped", "--timeout=0.3s").returncode == 124


def test_a_users_environment_and_reward_score_as_they_did(desk):
    assert runs.scores(desk) == TRAINER["scores"]


def test_routes_and_metric_names_remain_and_sigterm_exits_with_143(desk):
    servers, ending = runs.servers(desk, "stopped")
    assert not lost(TRAINER["servers"], servers)
    assert (ending["exitCode"], json.loads(ending["message"])["state"]) == (143, "Stopped")


def test_a_checkpoint_of_another_shape_is_refused_with_78(desk):
    ending = runs.refuse_another_rank(desk, "stopped")
    reason = json.loads(ending["message"])["notice"]["reason"]
    assert (ending["exitCode"], reason) == (78, "InvalidResume")


def test_the_trainer_restores_the_adapter_and_the_history(desk):
    ending = runs.finish_without_steps(desk, "stopped")
    report, run = json.loads(ending["message"]), desk.folder / "stopped"
    assert (ending["exitCode"], report["state"], report["warnings"]) == (0, "Succeeded", [])
    before = json.loads(TRAINER["endings"]["succeeded"]["message"])
    assert not lost(before["progress"], report["progress"])

    old, new = (load_file(folder / "adapter" / WEIGHTS) for folder in (CHECKPOINT, run))
    assert all(tensor.any() for tensor in old.values())
    assert_equal(new, old)
    for name in ("metrics.jsonl", "outcomes.jsonl", "samples.jsonl", "run.json"):
        assert (run / name).read_bytes() == (STOPPED / name).read_bytes()


@pytest.mark.vllm
def test_a_stopped_run_resumes_and_ends_as_one_that_the_release_finished(desk):
    if not shutil.which("vllm"):
        pytest.skip("needs a `vllm` on PATH that runs on this machine; `make test` provides one")
    run, log, training = desk.folder / "stopped", desk.folder / "log", recorded("training")
    desk.hold(STOPPED_AT + 2)
    with log.open("w") as file, desk.train("stopped", stdout=file, stderr=file) as process:
        desk.wait_for("stopped", STOPPED_AT + 1, process)
        metrics = runs.metrics_of(process)
        desk.release()
        assert process.wait() == 0, log.read_text()

    assert "warning:" not in log.read_text()
    history = lines(run / "metrics.jsonl")
    assert [line["step"] for line in history] == list(range(1, STEPS + 1))
    assert history[:STOPPED_AT] == lines(STOPPED / "metrics.jsonl")
    assert not lost(lines(FINISHED / "outcomes.jsonl"), lines(run / "outcomes.jsonl"))
    assert max(line["mismatchKL"] for line in history) < 1e-6
    last = run / "checkpoints/step-000006-attempt-2"
    old, new = (load_file(folder / "optimizer.safetensors") for folder in (CHECKPOINT, last))
    assert new["step"] == STEPS
    # Whatever was sampled since, each of Adam's second moments has at most decayed.
    assert (new["exp_avg_sq"] >= 0.99 * old["exp_avg_sq"]).all()
    assert not lost(
        read(next(FINISHED.glob("checkpoints/*/state.json"))), read(last / "state.json")
    )
    assert not lost(runs.layout(FINISHED), runs.layout(run))
    assert set(training["logs"]) <= {path.name for path in (run / "logs").iterdir()}
    assert not lost(training["metrics"], metrics)


@pytest.mark.vllm
@pytest.mark.soak
def test_eval_of_a_stored_checkpoint_gives_the_figure_that_the_release_measured(desk):
    require_vllm()
    (result,) = json.loads(output(desk, "eval", "finished", "--json"))["results"]
    (stored,) = read(FINISHED / "evaluation/step-000006.json")
    assert result.items() >= {key: value for key, value in stored.items() if value}.items()
    assert result["reward"] != read(FINISHED / "evaluation/step-000000.json")[0]["reward"]
