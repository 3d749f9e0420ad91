"""What every run leaves for people to read: its spec, and some of its samples."""

import json
from dataclasses import replace

import pytest

from rljob.api.spec import Spec
from rljob.telemetry import excerpts
from tests.rig import lines, until


@pytest.fixture(autouse=True)
async def replica(rig):
    return await rig.replica()


def written_spec(rig):
    file = rig.output / "spec.json"
    return json.loads(file.read_text()) if file.exists() else None


async def test_the_spec_is_kept_whole_but_for_its_secrets(rig):
    variables = [{"name": "A", "value": "hunter2"}]
    arguments = {
        **dict.fromkeys(("api_key", "aws_secret_access_key", "privateKey"), "hunter2"),
        "api_keys": ["hunter2"],
        "credentials": {"pass": "hunter2"},
    }
    rig.set(
        env=variables,
        podTemplate={"spec": {"containers": [{"name": "trainer", "env": variables}]}},
        dataset={"source": "https://me:hunter2@data.test/rows.jsonl?signature=hunter2"},
        rewards=[{"name": "r", "url": "http://grader", "apiKeyEnv": "A", "args": arguments}],
        storage={"url": "s3://key:a/hunter2@bucket"},
        code={"url": "https://code.test:8443/task@v1.tar"},
        inference={"args": ["--hf-token", "hunter2", "--hf-token=hunter2", "--seed", "1"]},
    )
    await rig.trainer().succeeds()
    assert "hunter2" not in (rig.output / "spec.json").read_text()
    spec = Spec.model_validate(written_spec(rig))
    assert spec.dataset.source == "https://***@data.test/rows.jsonl?***"
    assert spec.code.url == "https://code.test:8443/task@v1.tar"
    assert spec.inference.args == ["--hf-token", "***", "--hf-token=***", "--seed", "1"]
    assert (spec.env[0].name, spec.rewards[0].api_key_env, spec.rollout.max_tokens) == ("A", "A", 4)
    assert written_spec(rig)["sync"]["maxStaleness"] == 2  # a default


async def test_the_spec_follows_an_edit_but_not_a_refused_resume(rig):
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: written_spec(rig))
    await rig.edit(training={"learningRate": 0.5})
    await until(lambda: written_spec(rig)["training"]["learningRate"] == 0.5)
    trainer.child.awake.set()
    await trainer.succeeds()
    rig.set(training={"seed": 7})
    await rig.trainer().fails("InvalidResume")
    assert written_spec(rig)["training"]["seed"] == 0


async def test_samples_are_the_best_and_worst_of_the_last_steps(rig):
    rig.set(rollout={"promptsPerStep": 8, "samplesPerPrompt": 4}, output={"saveRollouts": True})
    await rig.trainer().succeeds()
    kept = lines(rig.output / "samples.jsonl")
    assert [one["step"] for one in kept] == [step for step in range(4, 9) for _ in range(6)]
    everything = lines(rig.output / "rollouts/step-000008.jsonl")
    assert all(one in everything for one in kept[-6:])
    rewards = [one["reward"] for one in everything]
    assert (kept[-6]["reward"], kept[-1]["reward"]) == (max(rewards), min(rewards))


async def test_a_resume_brings_back_the_samples_of_its_checkpoint(rig):
    rig.set(training={"steps": 100_000}, checkpoint={"everySteps": 7})
    trainer = rig.trainer()
    await until(lambda: trainer.attempt.history.checkpoint)
    rig.set(checkpoint={"everySteps": 100_000})
    trainer.attempt.settings.update(rig.set())
    await trainer.reaches(trainer.report.progress.step + 12)
    await trainer.kill()
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: trainer.report.state == "Running")
    step = trainer.report.progress.step
    assert step % 7 == 0 and trainer.report.progress.throughput.bottleneck
    assert {one["step"] for one in lines(rig.output / "samples.jsonl")} == set(
        range(step - 4, step + 1)
    )


async def test_samples_stay_small_and_readable_whatever_was_said(rig):
    rig.set(training={"steps": 1}, rollout={"samplesPerPrompt": 3}, output={"saveRollouts": True})
    rollout = rig.task.rollout
    talk = [{"role": "tool", "content": f"turn {n} " + "x" * 2000} for n in range(300)]

    async def wordy(row, policy):
        group = await rollout(row, policy)
        first, *rest = (replace(one, completion=talk) for one in group.episodes)
        failed = replace(first, reward=None, error="half a pair: \ud800")
        return replace(group, prompt="start" + "y" * 100_000 + "end", episodes=[failed, *rest])

    rig.task.rollout = wordy
    report = await rig.trainer().succeeds()
    assert "half a pair: ?" in report.model_dump_json()
    *scored, failed = lines(rig.output / "samples.jsonl")
    assert (len(scored), failed["reward"], failed["error"]) == (6, None, "half a pair: ?")
    assert len(json.dumps(failed)) < 4 * excerpts.TEXT_CHARACTERS
    assert failed["prompt"].startswith("start") and failed["prompt"].endswith("end")
    assert "characters left out" in failed["prompt"]
    assert failed["completion"][0]["content"].startswith("turn 0 ")
    assert failed["completion"][-1]["content"].startswith("turn 299 ")
