"""What the views say of learning and of the pace."""

import dataclasses
import io
import re

import pytest
from rich.console import Console

from rljob.api.status import Progress
from rljob.api.wire import Notice, Report
from rljob.cli.screen import Screen
from rljob.cli.train.run import RunView
from rljob.telemetry.history import StepHistory
from rljob.view import terminal
from rljob.view.curves import Chart, Curve
from rljob.view.plot import Plot
from tests.view.runs import made, steps
from tests.view.test_recipes import curves, logged, watched
from tests.view.test_terminal import BRAILLE, printed, screen

FIGURES = {
    "entropy": 0.41,
    "sampledEntropy": 0.42,
    "rewardStd": 0.25,
    "minReward": -1,
    "maxReward": 2,
    "advantageStd": 0.9,
    "minCompletionLength": 12,
    "completionLength": 120,
    "p95CompletionLength": 300,
    "maxCompletionLength": 512,
    "truncated": 0.03,
    "clippedLowFraction": 0.01,
    "clippedHighFraction": 0.02,
    "maxRatio": 1.7,
    "mismatchKL": 0.004,
    "samplerKL": 0.001,
}


def warning(step, words=1):
    return {"reason": "RewardGamed", "step": step, "message": f"evidence {step}" + " more" * words}


def learning(**status):
    return made([line | FIGURES for line in steps([0.5] * 20)], **status)


def test_every_figure_has_a_curve():
    found = curves(learning())
    drawn = {points[-1][1] for chart in found.values() for points in chart.values()}
    assert drawn >= set(FIGURES.values())
    assert [points[-1][1] for points in found["Mismatch KL"].values()] == [0.004, 0.001]


def test_the_live_view_and_the_lines_have_the_figures_that_people_watch():
    result = {"name": "test", "step": 20, "reward": 0.625, "standardError": 0.0312}
    run = learning(evaluation=[result])
    run = dataclasses.replace(run, evaluations=run.status.evaluation)
    shown = watched(run, height=24)
    assert re.search(r"Reward training 0.5 test 0.625 ± 0.031 Entropy nats 0.41", shown)
    assert "reward 0.5, standard deviation 0.25, entropy 0.41" in shown
    assert "mean 120 tokens, 95th percentile 300, longest 512, 3% cut off" in shown
    assert "Completion length" not in shown and "Completion length" in watched(run, height=45)
    assert watched(run, encoding="ascii").count("0.625 +/- 0.031") == 2
    assert "reward 0.500  entropy 0.410  length 120  1,200 tokens/s" in logged(run)[0]
    assert "evaluation test at step 20: reward 0.625 ± 0.031, pass@1 -" in logged(run)


def test_a_warning_is_explained_and_its_step_marked():
    rows = screen(terminal.Dashboard(learning(warnings=[warning(10)])), height=24).splitlines()
    assert rows[1].strip() == "RewardGamed at step 10: evidence 10 more"
    first, last = rows[4].index("│") + 1, rows[14].index("step 20") + len("step 20")
    assert rows[8].index("┊") == pytest.approx((first + last) / 2, abs=1)


def test_older_warnings_are_only_named_where_room_is_short():
    run = learning(warnings=[warning(step, words=40) for step in range(1, 7)])
    assert watched(run, height=40).count("evidence") == 6
    shown = watched(run, width=80, height=20)
    assert shown.startswith("job") and BRAILLE.search(shown)
    assert (
        "RewardGamed at step 1, " in shown and "evidence 1" not in shown and "evidence 6" in shown
    )


def test_a_pipe_gets_each_warning_once():
    log = terminal.ProgressLog()
    said = [log.new_lines(made(warnings=list(map(warning, now)))) for now in ([1], [1], [1, 2])]
    assert said == [
        ["warning: RewardGamed at step 1: evidence 1 more", "Pending"],
        [],
        ["warning: RewardGamed at step 2: evidence 2 more"],
    ]


def test_run_prints_a_warnings_message_once(tmp_path, capsys, caplog):
    notice = Notice(reason="RewardGamed", message=warning(1)["message"])
    progress = Progress.model_validate({"warnings": [warning(1)]})
    report = Report(attempt=1, generation=1, state="Running", progress=progress, warnings=[notice])
    RunView("job", tmp_path, Screen(None, warns=False)).show(report)
    assert (capsys.readouterr().out + caplog.text).count("evidence") == 1
    shown = screen(terminal.Dashboard(made(warnings=[warning(1)]), explains=False))
    assert "RewardGamed at step 1" in shown and "evidence" not in shown


@pytest.mark.parametrize(
    ("colours", "width", "drawn"), [("standard", 200, 6), ("256", 200, 12), ("256", 24, 7)]
)
def test_only_curves_with_a_name_and_a_colour_of_their_own_are_drawn(colours, width, drawn):
    chart = Chart("Many", [Curve(f"c{n}", [1, 2], [n, n]) for n in range(20)])
    plot = Plot(chart, width, Console(file=io.StringIO(), color_system=colours))
    output = printed(plot.draw(len(plot.legend), rows=40), width, color_system=colours)
    named = re.findall(r"\x1b\[([\d;]+)mc\d+ ", output)
    assert len(set(named)) == len(named) == drawn and f"{20 - drawn} more" in output
    assert set(re.findall(r"\x1b\[([\d;]+)m[\u2801-\u28ff]", output)) == set(named)


def bursting():
    """Three batches end together every 12 s, but the last two are ready at once."""
    seconds = [10, 1, 1] * 4 + [0.1, 0.1]
    return [
        {"step": step, "tokens": 400, "stepSeconds": took, "tokensPerSecond": 400 / took}
        | {"time": 0, "skippedPrompts": {}}
        for step, took in enumerate(seconds, 1)
    ]


def test_a_burst_is_not_drawn_as_the_pace():
    run = dataclasses.replace(
        made(bursting(), progress="14/14"), spec={"sync": {"maxStaleness": 2}}
    )
    found = curves(run)
    assert found["Tokens a second"]["generated"][2:] == [(step, 100) for step in range(3, 13)]
    assert found["Seconds"]["step"][-1] == (12, 1)
    on_policy = curves(dataclasses.replace(run, spec={"sync": {"maxStaleness": 0}}))
    assert on_policy["Tokens a second"]["generated"][-1] == (14, 4000)


def test_a_burst_is_not_the_pace_of_the_status():
    history, paces = StepHistory(), []
    for line in bursting():
        history.add(line)
        pace = history.progress(steps=14, max_staleness=2).throughput
        paces.append((pace.tokens_per_second, pace.step_seconds))
    assert paces[5:] == [(100, 4)] * 9
    assert history.progress(steps=14, max_staleness=16).throughput  # better than none
