import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from rljob.learner.model.loading import decoder_layers
from rljob.learner.model.packing import plan
from tests.learner.helpers import (
    as_sampled,
    assert_same,
    gradient_of,
    groups,
    make_spec,
    no_compiler,
    plain_logprobs,
    trained,
    with_advantage,
)


@pytest.mark.parametrize("loss", ["MaskedRatio", "GSPO"])
def test_the_gradient_does_not_depend_on_how_the_batch_is_split(dense, loss):
    data = groups(count=7, size=2)
    budgets = {len(plan(data, budget)): budget for budget in range(16, 200)}
    results = []
    for packs in (1, 4, 7):
        training = {"microBatchTokens": budgets[packs], "loss": {"name": loss}}
        learner = trained(make_spec(dense, training=training))
        results.append(gradient_of(learner, data))
        results.append(gradient_of(learner, data[8:], data[:2], data[2:8]))
    for gradient, metrics in results[1:]:
        assert_same(gradient, results[0][0])
        assert metrics == pytest.approx(results[0][1], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
    ],
)
def test_packs_and_the_chunked_head_give_the_models_own_gradient(model_of, family, config):
    spec = make_spec(model_of(family, **config), rollout={"temperature": 0.8})
    data = groups(completion=100)  # more than one chunk of logits
    packed, _ = gradient_of(trained(spec), data)
    assert_same(packed, gradient_of(trained(spec, mode="alone"), data)[0])


def test_logits_are_made_in_chunks_and_only_for_trained_tokens(dense):
    learner, sizes = trained(make_spec(dense)), []
    head = learner.forward.model.get_output_embeddings()
    head.register_forward_hook(lambda _module, _inputs, logits: sizes.append(len(logits)))
    data = groups(completion=100)
    gradient_of(learner, data)
    assert max(sizes) < sum(sizes) == sum(datum.trained.sum() for datum in data)


def count_passes(learner):
    calls = []
    decoder_layers(learner.forward.model)[0].input_layernorm.register_forward_hook(
        lambda *_: calls.append(1)
    )
    return calls


def test_gradient_checkpointing_recomputes_and_changes_nothing(model_of):
    model = model_of("qwen3", attention_dropout=0.5)
    learner = trained(make_spec(model, training={"gradientCheckpointing": True}))
    passes = count_passes(learner)
    gradient, _ = gradient_of(learner, groups())
    assert len(passes) == 2
    assert_same(gradient, gradient_of(trained(make_spec(model)), groups())[0], 1e-6)


def test_full_packs_run_as_groups_arrive(dense):
    learner = trained(make_spec(dense, training={"microBatchTokens": 40}))
    passes = count_passes(learner)
    learner.accumulate(groups(count=1, seed=0))
    assert not passes
    learner.accumulate(groups(count=1, seed=1))
    assert passes


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.7])
def test_with_equal_weights_the_ratio_is_one_at_any_temperature(dense, temperature):
    learner = trained(make_spec(dense, rollout={"temperature": temperature}))
    _, metrics = gradient_of(learner, as_sampled(learner, groups(), temperature))
    assert metrics["meanRatio"] == pytest.approx(1, abs=1e-5)
    assert metrics["mismatchKL"] < 1e-9


def test_sequences_without_advantage_count_but_are_not_run(dense):
    spec = make_spec(dense)
    learner, data = trained(spec), groups()
    idle = [with_advantage(datum, 0.0) for datum in data]
    alone, _ = gradient_of(learner, data)
    assert_same(gradient_of(learner, data, idle)[0], alone / 2)
    learner.accumulate(data + idle)
    assert learner.update(spec.training, 1, True).tokens == sum(s.trained.sum() for s in data)


def test_a_batch_with_no_signal_still_measures_the_mismatch(dense):
    idle = [with_advantage(datum, 0.0) for datum in groups()]
    gradient, metrics = gradient_of(trained(make_spec(dense)), idle)
    assert not gradient.any()
    assert metrics["mismatchKL"] > 0


def test_the_kl_term_reaches_sequences_without_advantage(dense):
    idle = [with_advantage(datum, 0.0) for datum in groups(count=4)]
    learner = trained(make_spec(dense, training={"loss": {"klCoefficient": 1}}))
    learner.accumulate(idle)
    gradient, tokens, _ = learner.mean_gradient()
    assert gradient.any()
    assert tokens == sum(datum.trained.sum() for datum in idle)


def test_a_sequence_with_nothing_to_train_on_is_left_out(dense):
    learner, data = trained(make_spec(dense)), groups()
    empty = replace(data[0], weights=np.zeros_like(data[0].weights))
    assert torch.equal(gradient_of(learner, [empty, *data])[0], gradient_of(learner, data)[0])


@pytest.mark.slow
def test_packs_of_every_width_run_the_code_that_was_compiled_at_the_start(dense, compiling_with):
    compiling_with("aot_eager")
    spec = make_spec(dense, training={"microBatchTokens": 1024})
    learner, plain, widths = trained(spec, mode="compiled"), trained(spec), set()
    embeddings = learner.forward.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _module, inputs: widths.add(inputs[0].shape[1]))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for data in groups(count=1), groups(completion=90), groups(count=1, size=1, prompt=1100):
            assert_same(gradient_of(learner, data)[0], gradient_of(plain, data)[0])
    assert learner.forward.mode == "compiled"
    assert widths == {256, 512, 1152}


def test_a_model_that_cannot_be_compiled_trains_uncompiled(dense, caplog, compiling_with):
    compiling_with(no_compiler)
    spec = make_spec(dense, training={"microBatchTokens": 512})
    learner = trained(spec, mode="compiled")
    gradient, _ = gradient_of(learner, groups())
    assert learner.forward.mode == "packed"
    assert "going on without it" in caplog.text
    status = learner.update(spec.training, 1, last=True).learner
    assert status.mode == "Packed"
    assert re.match("compiling failed .*no C compiler", status.slow_because)
    assert_same(gradient, gradient_of(trained(spec), groups())[0])


def test_each_token_has_a_weight_and_an_advantage_of_its_own(dense):
    learner, random = trained(make_spec(dense)), np.random.default_rng(0)
    data = [
        replace(
            datum,
            weights=np.float32(random.uniform(0.1, 2, len(datum.tokens)) * datum.trained),
            advantages=np.float32(random.normal(size=len(datum.tokens))),
        )
        for datum in as_sampled(learner, groups())
    ]
    total = 0
    for datum in data:
        log_p = plain_logprobs(learner.forward.model, datum.tokens)
        total -= (torch.from_numpy(datum.weights * datum.advantages)[1:] * log_p).sum()
    parts = torch.autograd.grad(
        total / sum(datum.weights.sum() for datum in data), learner.weights.parameters
    )
    assert_same(gradient_of(learner, data)[0], torch.cat([part.flatten() for part in parts]))
