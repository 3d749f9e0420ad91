"""Each loss, through the whole learner, against a token-by-token version in float64."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from rljob.api.training import Loss
from rljob.learner.loss.builtin import LOSSES
from rljob.learner.loss.function import LossFunction
from tests.learner.helpers import (
    assert_same,
    gradient_of,
    groups,
    make_spec,
    plain_logprobs,
    trained,
)

TEMPERATURE = 0.3  # sharp enough that probabilities can differ by more than MaskedRatio allows


def reference_loss(name, low, high, log_p, log_q, advantage):
    """One sequence's summed loss, and how many of its tokens were clipped low and high."""
    total, clipped = 0, np.zeros(2)
    for ours, theirs in zip(log_p, log_q, strict=True):
        ratio = ((log_p - log_q).mean() if name == "GSPO" else ours - theirs).exp()
        if name == "MaskedRatio":
            held = not -low <= ours.exp() - theirs.exp() <= high
            total += 0 if held else -advantage * ratio
        elif name == "CISPO":
            weight = min(max(ratio.item(), 1 - low), 1 + high)
            held = weight != ratio.item()
            total += -advantage * weight * ours
        else:
            held = ratio > 1 + high if advantage > 0 else ratio < 1 - low
            total += -min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        clipped[int(ratio > 1)] += int(held)
    return total, clipped


@pytest.mark.parametrize(
    ("loss", "low", "high"),
    [
        ({"name": "MaskedRatio"}, 0.3, 0.3),
        (
            {"name": "MaskedRatio", "clipLow": 0.05, "clipHigh": 1e-4, "klCoefficient": 0.5},
            0.05,
            1e-4,
        ),
        ({"name": "GRPO"}, 0.2, 0.2),
        ({"name": "GRPO", "clipHigh": 0.9, "klCoefficient": 0.1}, 0.2, 0.9),
        ({"name": "CISPO"}, 1, 4),
        ({"name": "GSPO"}, 0.2, 0.2),
    ],
)
def test_loss_gradient_and_metrics_match_the_reference(dense, tmp_path, loss, low, high):
    spec = make_spec(dense, training={"loss": loss}, rollout={"temperature": TEMPERATURE})
    learner = trained(spec)
    learner.save(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(dense)
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).double()

    random = np.random.default_rng(0)
    data, total, clipped, log_ratios, penalties = [], 0, 0, [], []
    for datum in groups(count=3):
        log_p = plain_logprobs(model, datum.tokens, TEMPERATURE)[datum.trained[1:]]
        log_q = (log_p.detach().numpy() + random.normal(size=len(log_p))).clip(max=0)
        log_q[0] = -0.5 if len(data) % 3 == 0 else log_q[0]
        logprobs = np.zeros_like(datum.logprobs)
        logprobs[datum.trained] = log_q
        data.append(replace(datum, logprobs=logprobs))
        log_q = torch.from_numpy(logprobs[datum.trained]).double()
        part, held = reference_loss(
            loss["name"], low, high, log_p, log_q, float(datum.advantages[0])
        )
        with torch.no_grad(), model.disable_adapter():
            log_base = plain_logprobs(model, datum.tokens, TEMPERATURE)[datum.trained[1:]]
        penalties.append((log_base - log_p).exp() - 1 - (log_base - log_p))
        total += part + loss.get("klCoefficient", 0) * penalties[-1].sum()
        clipped += held
        log_ratios.append((log_p - log_q).detach())
    log_ratio = torch.cat(log_ratios)
    (total / len(log_ratio)).backward()

    gradient, metrics = gradient_of(learner, data)
    weights = sorted((n, p) for n, p in model.named_parameters() if p.requires_grad)
    assert_same(gradient.double(), torch.cat([p.grad.flatten() for _, p in weights]))
    assert 0 < clipped.sum() < len(log_ratio)
    expected = {
        "loss": total.item() / len(log_ratio),
        "clippedFraction": clipped.sum() / len(log_ratio),
        "clippedLowFraction": clipped[0] / len(log_ratio),
        "clippedHighFraction": clipped[1] / len(log_ratio),
        "maxRatio": log_ratio.max().exp().item(),
        "meanRatio": log_ratio.exp().mean().item(),
        "mismatchKL": (log_ratio.exp() - 1 - log_ratio).mean().item(),
    }
    if "klCoefficient" in loss:
        expected["kl"] = torch.cat(penalties).mean().item()
    assert metrics.pop("entropy") > 0  # test_objective.py has its reference
    assert metrics == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
@pytest.mark.parametrize(("ours", "theirs"), [(-0.1, -500.0), (-500.0, -0.1), (-3.0, -500.0)])
def test_an_extreme_ratio_stays_finite(name, advantage, ours, theirs):
    log_p = torch.tensor([ours], requires_grad=True)
    given = {"log_q": [theirs], "advantages": [advantage], "owners": [0]}
    tensors = {name: torch.tensor(values) for name, values in given.items()}
    loss, _ = LossFunction(Loss(name=name))(log_p=log_p, **tensors)
    loss.backward()
    assert math.isfinite(loss.item())
    assert math.isfinite(log_p.grad.item())


@pytest.mark.parametrize("name", LOSSES)
def test_each_token_is_moved_by_its_own_advantage(name):
    log_p, advantages = torch.full([4], -2.0, requires_grad=True), torch.tensor([2.0, -3, 0, 1])
    given = {"log_q": log_p.detach(), "advantages": advantages, "owners": torch.zeros(4).long()}
    LossFunction(Loss(name=name))(log_p=log_p, **given)[0].sum().backward()
    assert torch.equal(log_p.grad, -advantages)
