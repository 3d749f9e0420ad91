"""AdamW and its schedule."""

import pytest
import torch

from rljob.api.training import Training
from rljob.learner.optimizer import learning_rate
from tests.learner.helpers import (
    gradient_of,
    groups,
    make_spec,
    trained,
)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("Constant", [0.5, 1, 1, 1, 1, 1]),
        ("Linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("Cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_the_rate_warms_up_and_then_follows_the_schedule(schedule, rates):
    training = Training(steps=6, warmup_steps=2, learning_rate=1, schedule=schedule)
    assert [learning_rate(training, step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-6)
    assert learning_rate(training, 9) > 0  # steps was lowered in a running job


def test_updates_are_adamw_on_the_clipped_gradient_under_live_settings(dense):
    spec = make_spec(dense)
    learner = trained(spec)
    weights = torch.nn.Parameter(learner.weights.master.clone())
    reference = torch.optim.AdamW([weights])
    for step, (rate, decay, limit) in enumerate([(1e-2, 0, 1e3), (1e-3, 0.5, 0.01)], start=1):
        weights.grad, _ = gradient_of(learner, groups(seed=step))
        norm = torch.nn.utils.clip_grad_norm_([weights], limit)
        reference.param_groups[0].update(lr=rate, weight_decay=decay)
        reference.step()
        training = Training(steps=9, learning_rate=rate, weight_decay=decay, max_grad_norm=limit)
        learner.accumulate(groups(seed=step))
        metrics = learner.update(training, step, True).metrics
        assert (metrics["gradNorm"], metrics["learningRate"]) == pytest.approx((norm.item(), rate))
        torch.testing.assert_close(learner.weights.master, weights.data, atol=1e-6, rtol=0)
