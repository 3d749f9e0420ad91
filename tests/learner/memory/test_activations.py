"""Passes in a memory of a given size, which raises as a GPU's does."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from rljob.api.errors import JobError
from rljob.learner.memory.activations import Activations
from rljob.learner.model.loading import decoder_layers
from tests.learner.helpers import (
    assert_same,
    fail_in_backward,
    gradient_of,
    groups,
    make_spec,
    trained,
)

LAYERS = 8
SMALL = {"microBatchTokens": 256}


@pytest.fixture
def deep(model_of):
    return model_of("qwen3", num_hidden_layers=LAYERS)


def limit_memory(learner, tokens, fixed=0):
    """Make room for so many tokens in every layer, each of which also takes `fixed` tokens' worth.

    Returns the passes that fit, as they come.
    """
    layers, fitted = decoder_layers(learner.forward.model), []

    def check(_module, inputs):
        size, recomputed = inputs[0].shape[1], sum(layer.training for layer in layers)
        if (size + fixed) * (len(layers) - recomputed + bool(recomputed)) > tokens * len(layers):
            raise torch.OutOfMemoryError
        fitted.append((size, recomputed))

    learner.forward.model.get_input_embeddings().register_forward_pre_hook(check)
    return fitted


def test_micro_batches_shrink_before_anything_is_recomputed(deep):
    learner, data = trained(make_spec(deep, training=SMALL)), groups(count=8)
    fitted = limit_memory(learner, 60)
    gradient, metrics = gradient_of(learner, data)
    assert {recomputed for _, recomputed in fitted} == {0}
    assert 40 < max(size for size, _ in fitted) <= 60
    expected, expected_metrics = gradient_of(trained(make_spec(deep, training=SMALL)), data)
    assert_same(gradient, expected)
    assert metrics == pytest.approx(expected_metrics)


@pytest.mark.parametrize(("prompt", "fewest"), [(70, 3), (120, 6), (400, 8)])
def test_only_a_sample_that_is_too_long_recomputes_and_only_some_layers(deep, prompt, fewest):
    learner, runs = trained(make_spec(deep, training=SMALL)), Counter()
    fitted = limit_memory(learner, 60)
    for index, layer in enumerate(decoder_layers(learner.forward.model)):
        layer.input_layernorm.register_forward_hook(lambda *_, i=index: runs.update([i]))
    long = groups(count=1, size=1, prompt=prompt)
    gradient, _ = gradient_of(learner, long)
    ((_, recomputed),) = fitted
    assert fewest <= recomputed <= fewest + 1
    assert [runs[index] - 1 for index in range(LAYERS)] == [i < recomputed for i in range(LAYERS)]
    assert_same(gradient, gradient_of(trained(make_spec(deep, training=SMALL)), long)[0], 1e-6)

    gradient_of(learner, groups())
    assert {recomputed for _, recomputed in fitted[1:]} == {0}


def test_a_long_sample_that_needs_more_than_expected_leaves_the_others_as_they_were(deep):
    learner = trained(make_spec(deep, training=SMALL))
    learner.gradient.activations.capacity = 40
    fitted = limit_memory(learner, 90)
    fail_in_backward(learner, torch.OutOfMemoryError(), lambda: 0 < fitted[-1][1] < LAYERS)
    gradient_of(learner, groups(count=1, size=1, prompt=70))
    assert fitted[-1][1] == LAYERS
    fitted.clear()
    gradient_of(learner, groups())
    assert {recomputed for _, recomputed in fitted} == {0}
    assert learner.gradient.budget == 40


def test_where_hardly_a_token_fits_all_is_recomputed_and_packs_stay_large(deep):
    """As with adapters on experts, for which each layer keeps a copy of their weights."""
    learner, data = trained(make_spec(deep, training=SMALL)), groups(count=8)
    fitted = limit_memory(learner, 500, fixed=1000)
    assert_same(gradient_of(learner, data)[0], gradient_of(trained(make_spec(deep)), data)[0])
    assert {recomputed for _, recomputed in fitted} == {LAYERS}
    assert learner.gradient.budget == 256


@pytest.mark.parametrize(
    ("free", "fraction", "capacity"), [(9000, 1, 7600), (50_000, 0.2, 15_200), (1900, 1, None)]
)
def test_the_capacity_follows_from_a_measured_pass(monkeypatch, free, fraction, capacity):
    """Of 100,000 bytes, torch holds 3,000, all in use. A token takes one, and 1,000 stay spare."""
    readings = {
        "memory_allocated": 3000,
        "memory_reserved": 3000,
        "reset_peak_memory_stats": None,
        "max_memory_allocated": 3000 + 4096,
        "mem_get_info": (free, 100_000),
        "get_per_process_memory_fraction": fraction,
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(Activations, "_layers", [None] * LAYERS)
    activations = Activations(SimpleNamespace(device=torch.device("cuda")), 16384)
    activations.measure(lambda: None, 4096, spare=1000)
    assert activations.capacity == pytest.approx(capacity or math.inf)
    assert activations.recomputed(100) == (0 if capacity else LAYERS)


def test_with_checkpointing_asked_for_micro_batches_still_shrink(deep):
    learner = trained(make_spec(deep, training={"gradientCheckpointing": True}))
    fitted, data = limit_memory(learner, 10), groups(count=8)
    assert_same(
        gradient_of(learner, data)[0],
        gradient_of(trained(make_spec(deep, training=SMALL)), data)[0],
    )
    assert len(fitted) > 1
    assert {recomputed for _, recomputed in fitted} == {LAYERS}


@pytest.mark.parametrize("mode", ["packed", "alone"])
def test_a_pass_that_fails_in_its_backward_half_adds_nothing(dense, mode):
    learner, tries = trained(make_spec(dense), mode=mode), []
    fail_in_backward(learner, torch.OutOfMemoryError(), lambda: tries.append(1) or len(tries) == 1)
    gradient, metrics = gradient_of(learner, groups())
    assert len(tries) > 1
    expected, expected_metrics = gradient_of(trained(make_spec(dense)), groups())
    assert_same(gradient, expected)
    assert metrics == pytest.approx(expected_metrics)


@pytest.mark.parametrize("mode", ["packed", "alone"])
def test_a_sample_that_never_fits_names_the_remedy(deep, mode):
    learner = trained(make_spec(deep, training=SMALL), mode=mode)
    limit_memory(learner, 1)
    with pytest.raises(JobError, match=r"model\.maxLength") as raised:
        gradient_of(learner, groups())
    assert raised.value.reason == "OutOfMemory"


def test_a_warm_up_that_does_not_fit_lowers_the_budget(dense, compiling_with):
    def narrow_only(graph, _inputs):
        def run(*inputs):
            if any(torch.is_tensor(one) and one.ndim == 3 and one.shape[1] > 400 for one in inputs):
                raise torch.OutOfMemoryError
            return graph.forward(*inputs)

        return run

    compiling_with(narrow_only)
    learner = trained(make_spec(dense, training={"microBatchTokens": 512}), mode="compiled")
    assert 256 < learner.gradient.budget <= 400
    data = groups(completion=100)
    assert_same(gradient_of(learner, data)[0], gradient_of(trained(make_spec(dense)), data)[0])
    assert learner.forward.mode == "compiled"
