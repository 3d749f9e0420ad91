"""A sharded model on one rank: every family, and what follows a failure."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from rljob.api.errors import JobError
from rljob.learner.model.loading import decoder_layers
from tests.learner.helpers import (
    assert_same,
    fail_in_backward,
    gradient_of,
    groups,
    make_spec,
    no_compiler,
    soak,
    trained,
)
from tests.models import MOE_FAMILIES

pytestmark = pytest.mark.usefixtures("own_group")
SHARDED = {"trainer": {"gpus": 0, "shardModel": True}}
NARROW = {"training": {"microBatchTokens": 512}}
UNLIKE = ("deepseek_v3", "gemma4", "gpt_oss", "granitemoe", "qwen3_5")
"""Families whose layers differ most from each other."""
FAMILIES = (*MOE_FAMILIES, "gemma3_text", "gemma4", "phi3", "qwen3_5", "smolvlm")


@pytest.mark.parametrize("family", [f if f in UNLIKE else soak(f) for f in FAMILIES])
def test_the_layers_matrices_are_sharded_and_the_gradient_is_the_same(model_of, family):
    settings = {"lora": {"targetModules": ["o_proj"], "experts": family in MOE_FAMILIES}}
    learner = trained(make_spec(model_of(family), **settings, **SHARDED))
    gradient, _ = gradient_of(learner, groups())
    in_layers = set(decoder_layers(learner.forward.model).parameters())
    for name, weight in learner.forward.model.named_parameters():
        frozen_matrix = weight in in_layers and weight.ndim > 1 and "lora_" not in name
        assert isinstance(weight, DTensor) == frozen_matrix, name
    plain = trained(make_spec(model_of(family), **settings))
    assert_same(gradient, gradient_of(plain, groups())[0], 1e-5)


def test_running_out_of_memory_is_not_tried_again(dense):
    learner, passes = trained(make_spec(dense, **SHARDED)), []
    fail_in_backward(learner, torch.OutOfMemoryError(), lambda: not passes.append(1))
    with pytest.raises(JobError, match="microBatchTokens"):
        gradient_of(learner, groups())
    assert len(passes) == 1


@pytest.mark.soak
def test_compiled_layers_work_under_fsdp(dense, compiling_with):
    compiling_with("aot_eager")
    learner = trained(make_spec(dense, **NARROW, **SHARDED), mode="compiled")
    gradient, _ = gradient_of(learner, groups())
    assert learner.forward.mode == "compiled"
    assert_same(gradient, gradient_of(trained(make_spec(dense)), groups())[0])


def test_a_model_that_cannot_be_compiled_falls_back_before_it_is_sharded(dense, compiling_with):
    compiling_with(no_compiler)
    learner = trained(make_spec(dense, **NARROW, **SHARDED), mode="compiled")
    assert learner.forward.mode == "packed"
    expected, _ = gradient_of(trained(make_spec(dense)), groups())
    assert_same(gradient_of(learner, groups())[0], expected)


def test_a_later_failure_to_compile_names_the_remedy(dense):
    learner = trained(make_spec(dense, **SHARDED))
    layer = decoder_layers(learner.forward.model)[0]
    layer.mlp.forward = torch.compile(layer.mlp.forward, backend=no_compiler)
    learner.forward.running = torch.enable_grad
    with pytest.raises(JobError, match=r"(?s)TORCH_COMPILE_DISABLE.*no C compiler"):
        gradient_of(learner, groups())
