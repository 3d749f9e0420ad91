"""Recurrent layers over a pack, against transformers' own on each sequence."""

import pytest
import torch

from rljob.learner.model.loading import decoder_layers
from rljob.learner.model.packing import size_of
from tests.learner.helpers import assert_same, gradient_of, groups, make_spec, soak, trained
from tests.models import RECURRENT_FAMILIES

MAIN = ("qwen3_5", "qwen3_next")


@pytest.mark.parametrize("family", [f if f in MAIN else soak(f) for f in RECURRENT_FAMILIES])
def test_the_gradient_is_the_same_packed_as_alone(model_of, family):
    data = groups(prompt=70, completion=70)  # longer than a chunk of the recurrence
    expected, _ = gradient_of(trained(make_spec(model_of(family)), mode="alone"), data)
    for training in ({}, {"gradientCheckpointing": True, "microBatchTokens": 300}):
        learner = trained(make_spec(model_of(family), training=training))
        assert learner.forward.status.mode == "Packed"
        assert learner.forward.status.slow_because is None
        assert_same(gradient_of(learner, data)[0], expected)


def test_waiting_data_leaves_in_packs_that_are_full_without_sharing(model_of):
    learner, sizes = (
        trained(make_spec(model_of("qwen3_5_text"), training={"microBatchTokens": 256})),
        [],
    )
    plan = learner.gradient._plan
    learner.gradient._plan = lambda data: [sizes.append(size_of(p)) or p for p in plan(data)]
    gradient_of(learner, *(groups(count=1, size=4, prompt=40, seed=seed) for seed in range(6)))
    assert len(sizes) == 5  # 24 sequences of 44 to 48 tokens


@pytest.mark.soak
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gemma4"])
def test_compiled_layers_agree_and_are_compiled_once(model_of, compiling_with, family):
    compiling_with("aot_eager")
    spec = make_spec(model_of(family), training={"microBatchTokens": 512})
    learner, plain = trained(spec, mode="compiled"), trained(spec)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for data in (groups(), groups(count=1, completion=120, seed=1)):
            assert_same(gradient_of(learner, data)[0], gradient_of(plain, data)[0])
    assert learner.forward.status.mode == "Compiled"


def test_kernels_that_do_not_run_leave_the_plain_recurrence_and_the_status_says_so(model_of):
    """Here they fail for want of a GPU."""
    spec = make_spec(model_of("qwen3_5_text"))
    learner = trained(spec)
    model = learner.forward.model
    mixer = decoder_layers(model)[0].linear_attn
    learner.forward._recurrence._try_fused(mixer, model.dtype, model.device)
    assert "the kernels of fla-core" in learner.forward.status.slow_because
    assert_same(gradient_of(learner, groups())[0], gradient_of(trained(spec), groups())[0])
