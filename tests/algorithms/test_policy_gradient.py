"""From a scored group to the advantage and the weight of each token."""

import math
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.algorithms.advantages import centred
from rljob.algorithms.policy_gradient import PolicyGradient
from rljob.api.training import Training
from rljob.core.types import Draw, Episode, Group, PreparedGroup, Sample


def sample(length=2, teacher=None):
    """One token of prompt, and then tokens to which the sampler gave a logprob of -1."""
    trained = np.arange(length + 1) > 0
    scores = teacher and np.float32(teacher)
    return Sample(
        np.ones(length + 1, np.int32), trained, np.float32(-1 * trained), teacher_logprobs=scores
    )


def episode(reward, *samples, error=None):
    return Episode([*samples] or [sample()], 0, False, "", reward, error=error)


def algorithm(teacher_weight=0, estimator=None, **training):
    return PolicyGradient(
        Training.model_validate({"steps": 1} | training), teacher_weight, estimator
    )


async def prepare(chosen, *episodes):
    group = Group(0, "", [one if isinstance(one, Episode) else episode(one) for one in episodes])
    return PreparedGroup(Draw(0, 0, 0), group, await chosen.prepare(group))


@pytest.mark.parametrize(
    ("training", "size"),
    [
        ({}, 1),
        ({"loss": {"name": "GRPO"}}, 0.5**0.5),
        ({"loss": {"name": "GRPO"}, "advantage": {"scale": "None"}}, 1),
        ({"advantage": {"scale": "Group"}}, 0.5**0.5),
    ],
)
async def test_an_unscored_sample_leaves_the_baseline(training, size):
    prepared = await prepare(algorithm(**training), 3.0, None, 1.0)
    assert prepared.training.advantages == pytest.approx([size, None, -size])
    assert [one.advantages[-1] for one in prepared.training.data] == pytest.approx([size, -size])


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("rewards", [[0.1] * 7, [0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0]])
def test_rounding_gives_equal_rewards_no_spread(rewards, normalise):
    assert centred(rewards, normalise=normalise) == [0.0] * len(rewards)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=16))
def test_normalised_advantages_are_centred_and_bounded(rewards):
    values = centred(rewards, normalise=True)
    assert math.fsum(values) == pytest.approx(0, abs=1e-6)
    assert max(map(abs, values)) <= math.sqrt(len(rewards))


async def test_a_batchs_deviation_scales_the_rewards_and_not_the_teachers_term():
    chosen = algorithm(teacher_weight=1, advantage={"scale": "Batch"}, loss={"name": "GRPO"})
    taught = episode(1.0, sample(teacher=[np.nan, -1, -4]))
    failed = episode(None, error="odd")
    first, second = chosen.finish(
        [await prepare(chosen, taught, 0.0), await prepare(chosen, 5.0, failed, 5.0)]
    )
    size = 0.5 / statistics.stdev([1, 0, 5, 5])
    assert first.training.advantages == pytest.approx([size, -size])
    assert first.training.data[0].advantages[1:] == pytest.approx([size, size - 3])
    assert second.training.advantages == [0, None, 0] and not second.training.has_signal


async def test_by_sequence_an_episode_weighs_one_however_many_samples_it_became():
    episodes = episode(1.0, sample(1), sample(3)), episode(0.0, sample(2))
    prepared = await prepare(algorithm(loss={"aggregation": "Sequence"}), *episodes)
    weights = [one.weights.tolist() for one in prepared.training.data]
    assert weights == [[0, 0.25], [0, 0.25, 0.25, 0.25], [0, 0.5, 0.5]]


async def test_a_teacher_teaches_a_group_of_one_that_has_no_reward():
    alone = episode(None, sample(3, teacher=[np.nan, -0.5, -3, np.nan]))
    training = (await prepare(algorithm(teacher_weight=2), alone)).training
    assert training.has_signal and training.data[0].advantages.tolist() == [0, 1, -4, 0]


async def test_the_users_function_gets_the_scored_episodes_and_is_not_scaled():
    async def per_token(rewards, lengths):
        return [reward / length for reward, length in zip(rewards, lengths, strict=True)]

    chosen = algorithm(estimator=per_token, loss={"name": "GRPO"})
    prepared = await prepare(chosen, episode(6.0, sample(1), sample(2)), None, 8.0)
    assert prepared.training.advantages == [2, None, 4]
    assert (await prepare(chosen, 8.0)).training.advantages == [4]
    assert (await prepare(chosen, 8.0, None)).training.advantages == [0, None]  # it has no baseline
