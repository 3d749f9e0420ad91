"""TensorBoard; and, since it starts quickly, what holds for any tracker's process."""

import dataclasses
import html
import json
import os
import re
import signal

import psutil
import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from rljob.telemetry.trackers import tracking
from rljob.telemetry.trackers.points import STEPS_AT_ONCE, PointReader
from rljob.telemetry.trackers.worker import LIBRARIES
from tests.rig import lines, until
from tests.trackers.helpers import (
    HELD_OUT,
    WARM_LOSS,
    after_a_warm_start,
    assert_table,
    curves,
    eventually,
    killed_after_step_6,
    pause,
    scalars,
    warning,
)
from tests.view.recipes import supervised


@pytest.fixture(autouse=True)
def tensorboard(rig):
    rig.set(output={"trackers": {"tensorboard": True}})


def assert_complete(rig):
    assert len(list((rig.output / "tensorboard").iterdir())) == 1
    for name, points in curves(rig).items():
        assert scalars(rig.output / "tensorboard", name) == [approx(point) for point in points]
    assert [step for step, _ in tables(rig)] == [1, 3, 6, 8]
    for step, (columns, *rows) in tables(rig):
        assert_table(rig, step, columns, rows)


def tables(rig):
    """Each step's table, as TensorBoard's own plugin draws it."""
    events = EventAccumulator(str(rig.output / "tensorboard"), {"tensors": 0}).Reload()
    found = []
    for event in events.Tensors("completions") if events.Tags()["tensors"] else ():
        assert "completions" in events.PluginTagToContent("text")
        page = text_array_to_html(make_ndarray(event.tensor_proto), enable_markdown=True)
        assert set(re.findall(r"<(\w+)", page)) == {"table", "tbody", "tr", "td", "pre"}
        rows = [re.findall(r"(?s)<pre>(.*?)</pre>", row) for row in page.split("<tr>")[1:]]
        found.append((event.step, [list(map(html.unescape, row)) for row in rows]))
    return found


def has_step(rig, step):
    folder = rig.output / "tensorboard"
    return lambda: folder.exists() and step in dict(scalars(folder, "reward"))


def processes():
    children = psutil.Process().children()
    return [
        one
        for one in children
        if one.status() != "zombie" and "rljob.telemetry.trackers.worker" in one.cmdline()
    ]


async def test_after_a_resume_it_has_each_step_once_as_the_run_has_it(rig, monkeypatch):
    after_a_warm_start(monkeypatch)
    await killed_after_step_6(rig, has_step(rig, 6))
    report = await rig.trainer().succeeds()
    assert not report.warnings and not processes()
    assert [step for step, _ in curves(rig)[HELD_OUT]] == [0, 4, 8]
    assert scalars(rig.output / "tensorboard", "warmStart/loss") == WARM_LOSS
    assert_complete(rig)


async def test_a_prompt_stays_text_and_an_evaluation_has_all_its_figures(rig):
    rollout, prompt = rig.task.rollout, "</pre>\n\n![a](http://127.0.0.1/a.png) <img src=a> *b*"

    async def with_markup(row, policy):
        return dataclasses.replace(await rollout(row, policy), prompt=prompt)

    rig.task.rollout = with_markup
    await rig.trainer().succeeds()
    assert_complete(rig)
    (result,) = json.loads((rig.output / "evaluation/step-000008.json").read_text())
    figures = {f"rewards.{name}": mean for name, mean in result["rewards"].items()}
    for name in ("standardError", "completionLength", "maxCompletionLength", "truncated"):
        figures[name] = result[name]
    for name, value in figures.items():
        last = scalars(rig.output / "tensorboard", f"evaluation/test.{name}")[-1]
        assert last == approx((8, value))


async def test_tables_that_are_turned_off_are_neither_made_nor_sent(rig):
    await killed_after_step_6(rig, has_step(rig, 6))
    rig.set(output={"trackers": {"tensorboard": True, "completions": False}})
    await rig.trainer().succeeds()
    assert has_step(rig, 8)() and not tables(rig)
    assert [table["step"] for table in lines(rig.output / "completions.jsonl")] == [1, 3]


@pytest.mark.slow
async def test_its_file_reaches_an_object_store_as_do_the_spec_and_samples(rig, s3, s3_server):
    await rig.trainer(output=f"{s3}/run").succeeds()
    s3_server.client().get(f"{s3}/run", str(rig.output), recursive=True)
    assert len(rig.metrics()) == lines(rig.output / "samples.jsonl")[-1]["step"] == 8
    assert json.loads((rig.output / "spec.json").read_text())["training"]["steps"] == 8
    assert_complete(rig)


@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "its process died"), (signal.SIGSTOP, "no answer")]
)
async def test_a_crash_or_a_hang_is_a_warning_and_nothing_is_lost(rig, monkeypatch, fault, words):
    trainer = pause(rig.trainer(), after=3)
    await eventually(has_step(rig, 3))
    assert not [one for one in processes()[0].memory_maps() if "libtorch" in one.path]
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "CALL_SECONDS", 1)
        os.kill(processes()[0].pid, fault)
        assert words in await warning(trainer, "TensorBoardFailing")
        assert trainer.attempt.tracking.up == {"tensorboard": False}
    trainer.child.awake.set()
    await trainer.succeeds()
    assert_complete(rig)


async def test_a_hung_tracker_holds_up_neither_the_steps_nor_the_end(rig, monkeypatch):
    monkeypatch.setattr(tracking, "CALL_SECONDS", 10_000)
    monkeypatch.setitem(tracking.LAST_SECONDS, "Succeeded", 0.2)
    trainer = pause(rig.trainer(), after=1)
    os.kill((await until(processes))[0].pid, signal.SIGSTOP)
    await trainer.reaches(1)
    trainer.child.awake.set()
    assert [one.reason for one in (await trainer.succeeds()).warnings] == ["TensorBoardIncomplete"]
    assert not processes()
    rig.assert_whole_history()

    monkeypatch.setitem(tracking.LAST_SECONDS, "Succeeded", 120)
    await rig.trainer().succeeds()  # as when `rljob run` is given a finished run
    assert_complete(rig)


async def test_a_missing_library_or_address_fails_the_job_by_name(rig, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    rig.set(output={"trackers": {"mlflow": {}}})
    assert "MLFLOW_TRACKING_URI" in await rig.trainer().fails("InvalidTracker")
    monkeypatch.setitem(LIBRARIES, "tensorboard", "not_installed")
    message = await rig.trainer().fails("InvalidTracker")
    assert "output.trackers.tensorboard needs the package not_installed" in message


def test_history_waits_for_whole_lines_and_gives_names_that_any_tracker_takes(tmp_path):
    metrics, evaluations = tmp_path / "metrics", tmp_path / "evaluations"
    rewards = {"r": 1, "r/../a b!": 2}
    line = json.dumps({"step": 1, "time": 9.0, "rewards": rewards, "adapter": "v1", "loss": None})
    result = {"name": "test", "step": 1, "reward": 0.5, "passAtK": None, "unscored": 0}
    metrics.write_text(line[:20])
    evaluations.write_text(json.dumps([result]) + "\n")
    (tmp_path / "warm").touch()
    history = PointReader(tmp_path / "warm", metrics, evaluations, 1.0)
    assert history.more() == {}
    metrics.write_text(line + "\n")
    found = {
        series: [(p.step, p.time, p.values) for p in new] for series, new in history.more().items()
    }
    assert found == {
        "training": [(1, 9.0, {"rewards/r": 1, "rewards/r.a.b": 2})],
        "evaluation": [(1, 9.0, {HELD_OUT: 0.5, "evaluation/test.unscored": 0})],
    }
    assert history.more() == {}


def test_step_0_is_as_new_as_the_end_of_the_warm_start_and_a_mix_has_curves_by_dataset(tmp_path):
    count = STEPS_AT_ONCE + 1
    datasets = {"math": {"reward": None, "rewards": {"r": 1}, "teacherKL": 0.5}}
    files = {
        tmp_path / "warm": supervised(count, began=100),
        tmp_path / "metrics": [{"step": 1, "time": 999, "reward": None, "datasets": datasets}],
        tmp_path / "evaluations": [[{"name": "test", "step": 0, "reward": None, "teacherKL": 2}]],
    }
    for path, rows in files.items():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    reader = PointReader(*files, 1.0)
    warm = reader.more()["warmStart"] + reader.more()["warmStart"]
    assert [point.step for point in warm] == list(range(1, count + 1))
    (step,), (result,) = reader.more().values()
    assert step.values == {"datasets/math.rewards.r": 1, "datasets/math.teacherKL": 0.5}
    assert (result.time, result.values) == (100 + count, {"evaluation/test.teacherKL": 2})
