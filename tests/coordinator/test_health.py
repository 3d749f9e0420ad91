"""A run that trains on nothing says so, with the cause, and no other is told so."""

from dataclasses import replace

import pytest

from rljob.api.status import LearnerStatus
from tests.fakes.learner import FakeLearner


def shape_episodes(rig, *shapes):
    """Give each group's episodes these rewards, and whether they ran out of tokens."""
    play = rig.task._group

    async def shaped(*args):
        group = await play(*args)
        episodes = [
            replace(episode, reward=reward, truncated=truncated)
            for episode, (reward, truncated) in zip(group.episodes, shapes, strict=True)
        ]
        return replace(group, episodes=episodes)

    rig.task._group = shaped
    rig.set(rollout={"samplesPerPrompt": len(shapes)})


async def notice(rig, learner=None):
    await rig.replica()
    found = (await rig.trainer(learner=learner).succeeds()).notice
    assert not found or found.reason == "NoSignal"
    return found.message if found else ""


@pytest.mark.parametrize(
    ("steps", "shapes"),
    [
        (6, [(0, True), (1, True)]),
        (1, [(0, True), (1, True)]),
        (2, [(0, True), (0, True)]),
        (2, [(0, True), (1, False), (2, True)]),  # the one that is left has no advantage
    ],
)
async def test_samples_that_are_all_masked_are_named_as_the_cause(rig, steps, shapes):
    rig.set(training={"steps": steps, "maskTruncated": True})
    shape_episodes(rig, *shapes)
    assert "training.maskTruncated" in await notice(rig)
    assert {line["groupsWithSignal"] for line in rig.metrics()} == {0}


async def test_a_masked_sample_beside_one_that_teaches_is_no_cause_for_alarm(rig):
    rig.set(training={"steps": 6, "maskTruncated": True})
    shape_episodes(rig, (0, True), (1, False))
    assert await notice(rig) == ""


async def test_refill_replaces_a_group_that_is_all_masked(rig):
    rig.set(training={"steps": 1, "maskTruncated": True}, rollout={"refill": True})
    shape_episodes(rig, (0, True), (1, True))
    await notice(rig)
    assert rig.metrics()[0]["skippedPrompts"] == {"NoSignal": 16}


@pytest.mark.parametrize(("steps", "told"), [(1, False), (2, True)])
async def test_one_step_of_equal_rewards_may_be_chance(rig, steps, told):
    rig.set(training={"steps": steps})
    shape_episodes(rig, (1, True), (1, False))
    assert ("the same reward" in await notice(rig)) == told


async def test_a_short_continuation_that_learns_nothing_says_so(rig):
    assert await notice(rig) == ""
    rig.set(training={"steps": 11})
    shape_episodes(rig, (1, False), (1, False))
    assert "the same reward" in await notice(rig)


async def test_a_gradient_of_zero_is_named_although_the_rewards_differ(rig):
    class MasksEveryToken(FakeLearner):
        def update(self, training, step, last):
            update = super().update(training, step, last)
            return replace(update, metrics=update.metrics | {"gradNorm": 0.0})

    assert "the gradient has been zero" in await notice(rig, MasksEveryToken())


@pytest.mark.parametrize("cause", [None, "compiling failed (no compiler)"])
async def test_the_status_says_if_the_learner_takes_the_slow_way(rig, cause):
    status = LearnerStatus(mode="Packed", slow_because=cause)

    class Learner(FakeLearner):
        def update(self, *args):
            return replace(super().update(*args), learner=status)

    await rig.replica()
    report = await rig.trainer(learner=Learner()).succeeds()
    assert report.progress.learner == status
    said = [warning.message for warning in report.warnings if warning.reason == "SlowLearner"]
    assert said == [f"training is slow, as {cause}"] * bool(cause)
