"""The user's own loss: what it is given, and what is refused."""

import re
from pathlib import Path

import pytest
import torch

from rljob.api.training import Loss
from rljob.core.errors import JobError
from rljob.learner.loss import builtin
from rljob.learner.loss.function import LossFunction
from tests.learner.helpers import gradient_of, groups, make_spec, trained, with_advantage

GUIDE = Path(__file__).parents[3] / "docs/guides/algorithms.md"


def own(model, code, **loss):
    return trained(make_spec(model, training={"loss": {"function": "algo:loss"} | loss}), code=code)


@pytest.mark.parametrize("name", builtin.LOSSES)
def test_a_built_in_loss_can_be_pasted_as_ones_own(dense, code_with, name):
    source = Path(builtin.__file__).read_text() + f"\nloss = LOSSES[{name!r}]"
    clips = {"clipLow": 0.1, "clipHigh": 0.001}
    built_in = trained(make_spec(dense, training={"loss": {"name": name} | clips}))
    expected, metrics = gradient_of(built_in, groups())
    found, own_metrics = gradient_of(own(dense, code_with(source), **clips), groups())
    assert expected.any() and torch.equal(found, expected) and own_metrics == metrics


def test_it_sees_samples_without_an_advantage_too(dense, code_with):
    learner = own(dense, code_with("def loss(log_p, size): return -size * log_p"), args={"size": 2})
    data = [with_advantage(datum, 0) for datum in groups(count=4)]
    learner.accumulate([*data, *groups(seed=1)])
    _, tokens, metrics = learner.mean_gradient()
    assert tokens == sum(datum.trained.sum() for datum in (*data, *groups(seed=1)))
    assert metrics["loss"] > 2 and "clippedFraction" not in metrics


def test_it_may_leave_a_whole_micro_batch_out(dense, code_with):
    source = "def loss(log_p, advantages): return -log_p if advantages.any() else 0 * advantages"
    data = [with_advantage(datum, 0) for datum in groups()]
    assert not gradient_of(own(dense, code_with(source)), data)[0].any()


def test_a_failure_in_training_names_its_line(dense, code_with):
    source = "def loss(log_p):\n    assert len(log_p) < 20, 'too many'\n    return -log_p"
    with pytest.raises(JobError, match=r"algo:loss failed: .*too many \(algo.py, line 3\)"):
        gradient_of(own(dense, code_with(source)), groups())


@pytest.mark.parametrize(
    ("source", "args", "problem"),
    [
        ("def other(): pass", {}, "does not define loss"),
        ("def loss(logprobs): pass", {}, "missing a required argument: 'logprobs'. It is given"),
        ("def loss(log_p): pass", {"beta": 1}, "unexpected keyword argument 'beta'"),
        ("def loss(**_): pass", {"log_q": 1}, "cannot have an argument log_q"),
        ("def loss(log_p): pass", {}, "a loss for each token, but gave None"),
        ("def loss(log_p): return log_p.mean()", {}, "the shape [] for 18 tokens"),
        ("def loss(log_p): return log_p[:, None] * log_p", {}, "the shape [18, 18]"),
        ("def loss(log_p): return log_p, 0.5", {}, "but gave 0.5"),
        ("def loss(log_p): return log_p.detach()", {}, "has no gradient"),
        ("def loss(log_p): return log_p.round()", {}, "has no gradient"),
        ("def loss(log_p): return log_p.exp().mul_(2)", {}, "cannot be differentiated"),
        ("def loss(log_p, log_q): return (log_p - log_q).abs().sqrt()", {}, "gradient that is not"),
        (
            "def loss(log_p, advantages): return log_p * advantages / advantages.std()",
            {},
            "loss that is not finite where all advantages are 0",
        ),
    ],
)
def test_a_loss_that_cannot_train_is_refused(code_with, source, args, problem):
    with pytest.raises(JobError, match=re.escape(problem)) as raised:
        function = LossFunction(Loss(function="algo:loss", args=args), code_with(source))
        function.try_out(torch.device("cpu"))
    assert raised.value.reason == "InvalidAlgorithm"
    assert raised.value.message.startswith("training.loss.function: ")


def test_the_guides_loss_is_the_built_in_grpo(code_with):
    (source,) = re.findall(
        r"```python\n(import torch\n\n\ndef dapo.*?)```", GUIDE.read_text(), re.S
    )
    function = LossFunction(Loss(function="algo:dapo"), code_with(source))
    function.try_out(torch.device("cpu"))
    log_p, log_q, advantages = torch.randn(3, 100, generator=torch.Generator().manual_seed(0))
    loss, clipped = function(log_p=log_p, log_q=log_q, advantages=advantages)
    expected = builtin.grpo(log_p, log_q, advantages, 0.2, 0.28)
    assert torch.equal(loss, expected[0]) and torch.equal(clipped, expected[1])
