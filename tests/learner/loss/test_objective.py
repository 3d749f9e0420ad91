"""Entropy, truncated sampling, weights and demonstrations, against plain PEFT and autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from rljob.core.inputs import Candidates
from rljob.learner.model import head
from tests.learner.helpers import (
    as_demonstration,
    as_sampled,
    assert_same,
    full_spec,
    gradient_of,
    groups,
    make_spec,
    soak,
    start,
    trained,
)

TEMPERATURE, BONUS = 0.7, 0.3


def plain(learner, folder, scratch):
    learner.save(scratch)
    base = AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(base, scratch / "adapter", is_trainable=True).double()


def gradient_in(model):
    weights = sorted((n, p) for n, p in model.named_parameters() if p.requires_grad)
    return torch.cat([weight.grad.flatten() for _, weight in weights])


@pytest.mark.parametrize(
    ("truncated", "bonus"), [(False, BONUS), (True, 0), soak(False, 0), soak(True, BONUS)]
)
@pytest.mark.parametrize("mode", ["packed", "alone", "compiled"])
def test_entropy_candidates_and_weights(
    model_of, tmp_path, monkeypatch, compiling_with, mode, truncated, bonus
):
    compiling_with("eager")
    monkeypatch.setattr(head, "SMALL_CHUNK", 5)
    folder = model_of("gemma2", final_logit_softcapping=4.0, attn_logit_softcapping=None)
    loss = {"name": "CISPO", "clipHigh": 100, "entropyCoefficient": bonus}
    rollout = {"temperature": TEMPERATURE} | ({"topK": 9} if truncated else {})
    learner = trained(make_spec(folder, training={"loss": loss}, rollout=rollout), mode=mode)
    model, random = plain(learner, folder, tmp_path), np.random.default_rng(0)

    data, total, entropies = [], 0, []
    for datum in groups():
        ids = torch.as_tensor(datum.tokens, dtype=torch.long)
        logits = model(input_ids=ids[None]).logits[0, :-1][datum.trained[1:]] / TEMPERATURE
        log_p, kept = [], []
        for row, token in zip(logits, datum.tokens[datum.trained], strict=True):
            others = random.permutation(len(row))[: random.integers(9) if truncated else None]
            kept.append(sorted({token, *others}))
            distribution = torch.distributions.Categorical(logits=row[kept[-1]])
            log_p.append(distribution.logits[kept[-1].index(token)])
            entropies.append(distribution.entropy())
        losses = -datum.advantages[0] * torch.stack(log_p)
        total += (losses - bonus * torch.stack(entropies[-len(log_p) :])).mean()
        logprobs = np.zeros_like(datum.logprobs)
        logprobs[datum.trained] = torch.stack(log_p).detach()
        weights = datum.trained / np.float32(len(log_p))
        candidates = Candidates.of(kept) if truncated else None
        data.append(replace(datum, logprobs=logprobs, weights=weights, candidates=candidates))
    (total / len(data)).backward()

    gradient, metrics = gradient_of(learner, data)
    assert learner.forward.mode == mode
    assert_same(gradient.double(), gradient_in(model))
    assert metrics["loss"] == pytest.approx(total.item() / len(data), rel=1e-4)
    assert metrics["entropy"] == pytest.approx(torch.stack(entropies).mean().item(), rel=1e-4)
    assert metrics["meanRatio"] == pytest.approx(1, abs=1e-4) and metrics["mismatchKL"] < 1e-8


def test_the_entropy_of_full_weights_is_that_of_transformers_logits(dense):
    learner, data = start(full_spec(dense)), groups()
    model = AutoModelForCausalLM.from_pretrained(dense).double()
    logits = [model(torch.tensor(one.tokens)[None].long()).logits[0, :-1] for one in data]
    rows = torch.cat([own[one.trained[1:]] for own, one in zip(logits, data, strict=True)])
    expected = torch.distributions.Categorical(logits=rows).entropy().mean().item()
    assert gradient_of(learner, data)[1]["entropy"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("make", [make_spec, full_spec])
def test_what_is_only_measured_gives_the_samplers_mismatch_and_teaches_nothing(dense, make):
    learner = start(make(dense, training={"loss": {"entropyCoefficient": 1}}))
    expected, expected_metrics = gradient_of(learner, groups())
    fresh = as_sampled(learner, groups(seed=1))
    learner.measure([replace(one, logprobs=one.logprobs - 0.5) for one in fresh])
    gradient, metrics = gradient_of(learner, groups())
    assert metrics.pop("samplerKL") == pytest.approx(np.exp(0.5) - 1.5, rel=1e-3)
    assert metrics == expected_metrics and torch.equal(gradient, expected)
    assert "samplerKL" not in gradient_of(learner, groups())[1]


def test_a_demonstrations_loss_is_transformers_own_whatever_rl_is_set_to(dense, tmp_path):
    loss = {"name": "GSPO", "klCoefficient": 1, "entropyCoefficient": 1}
    rollout = {"temperature": 0.3, "topP": 0.5}
    learner = trained(make_spec(dense, training={"loss": loss}, rollout=rollout))
    model, data = plain(learner, dense, tmp_path), [*map(as_demonstration, groups())]

    def padded(rows, value):
        rows = [torch.as_tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    labels = padded((np.where(one.trained, one.tokens, -100) for one in data), -100)
    expected = model(input_ids=padded((one.tokens for one in data), 0), labels=labels).loss
    expected.backward()
    gradient, metrics = gradient_of(learner, data)
    assert metrics == {"loss": pytest.approx(expected.item(), rel=1e-5)}
    assert_same(gradient.double(), gradient_in(model))


def test_rl_does_not_inherit_the_warm_starts_moments(dense, tmp_path):
    spec = make_spec(dense)
    warm = start(spec)
    for step in (1, 2):
        warm.accumulate([*map(as_demonstration, groups(seed=step))])
        warm.update(spec.training, step, True)
    warm.save(tmp_path)
    fresh = start(make_spec(dense, lora={"initFrom": str(tmp_path / "adapter")}))
    for learner in warm, fresh:
        for last in (False, True):
            learner.accumulate(groups())
            learner.update(spec.training, 1, last)
    assert torch.equal(warm.weights.master, fresh.weights.master)
    assert warm.optimizer.state()["step"] == 2
