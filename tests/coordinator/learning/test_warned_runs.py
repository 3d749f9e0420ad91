"""Where a learning warning goes, once a rule has found it."""

import json

from rljob.api.status import EvaluationStatus, LearningWarning
from rljob.coordinator.main import TERMINATION_BYTES, termination_message
from rljob.telemetry.learning.rules import AFTER_EACH_STEP


async def test_a_warning_is_told_once_and_outlasts_a_resume(rig):
    rig.set(rollout={"maxTokens": 40})  # the fake engine uses them all
    await rig.replica()
    trainer = rig.trainer()
    report = await trainer.succeeds()
    (warning,) = report.progress.warnings
    assert (warning.reason, warning.step) == ("LengthLimitReached", 5)
    assert "100% of the samples in steps 1-5" in warning.message
    assert [(one.reason, one.message) for one in report.warnings] == [
        (warning.reason, warning.message)
    ]
    value = trainer.attempt.metrics.get_sample_value
    assert value("rljob_learning_warning", {"reason": warning.reason}) == 1

    rig.set(training={"steps": 12})
    report = await rig.trainer().succeeds()
    assert report.progress.warnings == [warning] and not report.warnings
    assert [line["step"] for line in rig.metrics() if "warnings" in line] == [5]
    assert json.loads((rig.output / "status.json").read_text())["warnings"] == [warning.to_dict()]


async def test_a_new_job_keeps_the_warnings_only_if_it_keeps_the_recipe(rig):
    rig.set(rollout={"maxTokens": 40})
    await rig.replica()
    warnings = (await rig.trainer().succeeds()).progress.warnings
    rig.set(checkpoint={"resumeFrom": str(rig.output)}, training={"steps": 9})
    assert (await rig.trainer(output=rig.folder / "same").succeeds()).progress.warnings == warnings
    for steps, found in (10, None), (12, None), (13, 13):  # the later two resume it
        rig.set(rollout={"maxTokens": 41}, training={"steps": steps})
        report = await rig.trainer(output=rig.folder / "other").succeeds()
        assert (report.progress.warnings and report.progress.warnings[0].step) == found


async def test_held_out_results_are_judged_against_the_steps_before_a_resume(rig):
    rig.set(training={"steps": 6}, evaluation={"everySteps": 6, "datasets": [{"name": "test"}]})
    rig.set(sync={"maxStaleness": 0})
    # The fake engine's tokens count its version in thousands. Held-out rows start at 500.
    rig.task.reward = lambda row, tokens: 0 if row >= 500 else int(tokens[0]) // 1000
    await rig.replica()
    assert (await rig.trainer().succeeds()).progress.warnings is None
    for steps in (12, 13, 14):
        rig.set(training={"steps": steps})
        (warning,) = (await rig.trainer().succeeds()).progress.warnings
        assert (warning.reason, warning.step) == ("HeldOutNotRising", 12)
        assert "from 2 in steps 1-5 to 9 in steps 8-12" in warning.message


async def test_the_last_report_keeps_every_reason_however_much_there_is_to_say(rig):
    await rig.replica()
    report = await rig.trainer().succeeds()
    report.progress.warnings = [
        LearningWarning(reason=reason, step=1, message="why " * 150) for reason in AFTER_EACH_STEP
    ]
    rewards = {f"reward-{number:040}": 0.5 for number in range(32)}
    report.progress.evaluation = [
        EvaluationStatus(name=name, step=8, reward=1, rewards=rewards) for name in "ab"
    ]
    text = termination_message(report)
    assert len(text) <= TERMINATION_BYTES
    progress = json.loads(text)["progress"]
    assert [one["reason"] for one in progress["warnings"]] == list(AFTER_EACH_STEP)
    assert [one["reward"] for one in progress["evaluation"]] == [1, 1]
