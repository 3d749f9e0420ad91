"""What the views make of a warm start, a teacher and a mix."""

import dataclasses
import re

import pytest

from rljob.view import charts, facts, terminal, transcript
from tests.view import recipes
from tests.view.runs import made, page, sample, steps
from tests.view.test_terminal import screen


def watched(run, **size):
    return " ".join(screen(terminal.Dashboard(run), **size).split())


def logged(run):
    return terminal.ProgressLog().new_lines(run)


def curves(run):
    return {
        chart.title: {
            one.name: list(zip(one.steps, one.values, strict=True)) for one in chart.curves
        }
        for topic in charts.everything(run).values()
        for chart in topic
    }


def test_a_warm_start_is_the_progress_while_it_lasts():
    run = recipes.warming()
    shown = watched(run)
    for words in ("warm start 12/50 19 s left", "Warm start loss", "Checkpoint of the warm start"):
        assert words in shown
    assert "Policy" not in shown and run.total_steps == 8
    assert "Warm start 12/50 after 6 s of training, 19 s left" in page(run)
    assert curves(run)["Warm start loss"]["loss"][:2] == [(1, 3), (3, 1)]


def test_after_a_warm_start_the_steps_come_first():
    run = recipes.warmed()
    assert re.search("2/8 20 s left Reward .* Tokens a second", watched(run))
    assert "Step 2/8 after 29 s of training" in page(run)
    assert len(curves(run)["Warm start loss"]["loss"]) == 49


def test_lines_say_each_supervised_step_once_and_again_after_a_resume():
    log = terminal.ProgressLog()
    assert log.new_lines(recipes.warming(2)) == [
        "warm start  1/50  loss 3.000  900 tokens/s  0.5 s",
        "warm start  2/50  900 tokens/s  0.5 s",
        "Running",
    ]
    assert log.new_lines(recipes.warming(2)) == log.new_lines(recipes.warming(1)) == []
    lines = log.new_lines(recipes.warmed())
    assert len(lines) == 49 + 2 and lines[-2].startswith("step 1/8  reward 0.500  1,200 tokens/s")


@pytest.mark.parametrize(
    ("make", "progress"),
    [(recipes.only_warm_start, "warm start 50/50"), (recipes.only_evaluation, "evaluation only")],
)
def test_a_run_of_no_steps_shows_what_it_did_instead(make, progress):
    run = make()
    shown, text = watched(run), page(run)
    assert progress in shown and progress.capitalize() in text
    assert "test at step 0: reward" in shown and "Reward" not in curves(run)
    assert "No step has been made" not in text
    assert "in its evaluation/" in screen(transcript.samples(run, 1), width=200)


def test_with_no_reward_the_teachers_kl_comes_first():
    run = recipes.distilling()
    shown, lines = watched(run), logged(run)
    assert re.search("left Teacher KL training 0.1 test 0.2 .*Teacher KL 0.1, pods ready: 2", shown)
    assert lines[0] == "step  1/20  teacher KL 1.000  1,200 tokens/s  2.0 s"
    assert "evaluation test at step 10: teacher KL 0.2 (10 of 10 prompts scored)" in lines
    assert next(iter(curves(run).items()))[1]["test"] == [(0, 1.2), (10, 0.2)]
    assert "reward" not in shown.lower() and "pass@" not in shown + page(run)


def test_a_reward_and_a_teacher_are_shown_side_by_side():
    run = recipes.distilling(reward=0.5)
    assert re.search("Reward training 0.5 .*Teacher KL training 0.1", watched(run))
    assert "Tokens a second" in watched(run, width=180)
    assert "reward 0.500  teacher KL 1.000" in logged(run)[0]
    assert facts.evaluation(run.evaluations[0]).count("pass@1 0.5, teacher KL 1.2") == 1


def test_a_sample_without_a_reward_has_failed_only_if_it_has_an_error():
    run = made(samples=[sample(1, None), sample(2, None, prompt="q", error="the grader is down")])
    words = "Without a reward.*step 1, row 0: no reward.*Not scored.*step 2.*the grader is down"
    assert re.search(words, screen(transcript.samples(run, 9)), re.DOTALL)


def test_each_dataset_of_a_mix_has_its_own_curves():
    run = recipes.mixing()
    found = curves(run)
    assert found["Reward by dataset"] == {
        "code": [(step, 0.25) for step in range(1, 11, 2)],
        "math": [(step, step / 10) for step in range(1, 11)],
    }
    assert list(found["Each reward on math"]) == ["correct", "format"]
    assert "Each reward on code" not in found and "Entropy" in found
    assert "Reward by dataset code 0.25 math 1" in watched(run)
    assert "step 9, row 0 of code: reward 0" in screen(transcript.samples(run, 1))


def test_a_dataset_that_only_a_teacher_judges_has_only_that_curve():
    datasets = {"lines": {"reward": None, "teacherKL": 0.5}, "b": {"reward": 1, "teacherKL": 2}}
    run = dataclasses.replace(made(), steps=[{"step": 1, "datasets": datasets}])
    assert curves(run) == {
        "Reward by dataset": {"b": [(1, 1)]},
        "Teacher KL by dataset": {"b": [(1, 2)], "lines": [(1, 0.5)]},
    }


def test_a_mixs_samples_are_best_or_worst_within_their_dataset():
    rewards = {"small": (0, 1), "large": (4, 10)}
    samples = [sample(1, one, dataset=name) for name, own in rewards.items() for one in own]
    found = made(samples=samples).extremes(9)
    assert {title: [one.reward for one in found[title]] for title in found} == {
        "Best": [1, 10],
        "Worst": [0, 4],
    }


def test_a_warm_start_that_a_resume_left_out_is_not_the_progress():
    status = {"step": 7, "progress": "7/8", "warmStart": {"step": 0, "steps": 50}}
    assert "Step 7/8" in page(recipes.load(status, metrics=steps([0.5] * 7)))
