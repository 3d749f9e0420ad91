"""The coordinator's figures, against what the run did and against the manual."""

import re
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import generate_latest

from rljob.api.reasons import Reason
from rljob.api.status import AgentStatus
from rljob.telemetry import prometheus
from tests.prometheus import WARNED, documented, exported, whole_recipe
from tests.rig import until


async def test_the_metrics_say_what_the_history_says(rig):
    rig.set(evaluation={"everySteps": 4, "datasets": [{"name": "test"}]})
    await rig.replica()
    trainer = rig.trainer()
    value = trainer.attempt.metrics.get_sample_value
    assert (value("rljob_step"), value("rljob_reward"), value("rljob_checkpoint_step")) == (
        0,
        None,
        None,
    )
    report = await trainer.succeeds()
    history = rig.metrics()
    assert value("rljob_step") == value("rljob_target_steps") == value("rljob_checkpoint_step") == 8
    assert value("rljob_last_step_timestamp_seconds") == history[-1]["time"]
    for column, (name, _) in prometheus.LAST_STEP.items():
        assert value(f"rljob_{name}") == history[-1].get(column)
    assert value("rljob_generated_tokens_total") == 8 * 4 * 2 * 4
    assert value("rljob_samples_total", {"outcome": "scored"}) == 8 * 4 * 2
    waited = sum(line["inferenceWaitSeconds"] for line in history)
    assert value("rljob_wait_seconds_total", {"part": "Inference"}) == pytest.approx(waited)
    held_out = {"dataset": "test"}
    assert value("rljob_evaluation_reward", held_out) == report.progress.evaluation[0].reward
    assert value("rljob_evaluation_step", held_out) == 8


def test_a_warm_start_a_teacher_and_each_dataset_of_a_mix_have_their_gauges():
    value = whole_recipe().get_sample_value
    assert (value("rljob_warm_start_step"), value("rljob_warm_start_loss")) == (50, 0.25)
    assert (value("rljob_teacher_kl"), value("rljob_reward")) == (1.5, None)
    assert value("rljob_evaluation_teacher_kl", {"dataset": "test"}) == 0.75
    for name, values in (("rljob_dataset_reward", [0, None]), ("rljob_dataset_teacher_kl", [1, 2])):
        assert [value(name, {"dataset": dataset}) for dataset in ("math", "chat")] == values


async def test_failing_rewards_show_although_no_step_ends(rig):
    await rig.replica()
    rig.set(training={"steps": 100_000})
    trainer = rig.trainer()
    value = trainer.attempt.metrics.get_sample_value
    await trainer.reaches(1)

    def down(row, tokens):
        raise RuntimeError("the grader is down")

    rig.task.reward, reward = down, rig.task.reward
    await until(lambda: value("rljob_holdup", {"reason": "RewardsFailing"}))
    failed = value("rljob_samples_total", {"outcome": "failed"})
    await until(lambda: value("rljob_samples_total", {"outcome": "failed"}) > failed)
    rig.task.reward = reward
    await until(lambda: value("rljob_holdup", {"reason": "RewardsFailing"}) is None)


async def test_the_manual_lists_every_metric_with_its_labels(rig):
    rig.set(training={"steps": 100_000}, evaluation={"datasets": [{"name": "test"}]})
    episode = rig.task._episode
    rig.task._episode = lambda *args: replace(episode(*args), rewards={"r": 1, "r/made-up": 1})
    figures = {"status": AgentStatus(sandboxes=1), "outcomes": {"finished": 1}}
    rig.task.agent = SimpleNamespace(follow=lambda spec: None, **figures)
    replica = await rig.replica()
    trainer = rig.trainer()
    attempt = trainer.attempt
    await until(lambda: attempt.evaluations.latest and attempt.history.lines)
    # A metric shows its labels only once it has a sample.
    attempt.notices.hold(Reason.STORAGE_SLOW, "")
    attempt.learning.resume([WARNED])
    attempt.tracking.up["wandb"], attempt.history.skipped["NoSignal"] = True, 1
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        coordinator = (await client.get(f"{rig.url}/metrics")).text
        sidecar = (await client.get(f"{replica.url}/metrics")).text
    sidecar = re.sub(r"# TYPE (\w+_faults_total) .*", r'\g<0>\n\1{reason="EngineDown"} 1', sidecar)
    recipe = exported(generate_latest(whole_recipe()).decode())
    found = exported(coordinator) | {name for name in recipe if "{dataset}" in name}
    found -= {name.partition("{")[0] for name in found if "{" in name}
    assert found == documented("The coordinator") and "made-up" not in coordinator
    assert exported(sidecar) == documented("Each sidecar")
