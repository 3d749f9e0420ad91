"""The fused LoRA layer against PEFT's own."""

import peft
import pytest
import torch

from rljob.learner.model.fused_lora import fuse_lora
from tests.learner.helpers import assert_same


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(5, 6), (1, 5, 6)])
def test_it_gives_pefts_output_and_gradients_and_runs_only_when_compiled(bias, shape):
    torch.manual_seed(0)
    torch.compiler.reset()
    config = peft.LoraConfig(r=2, lora_alpha=7, target_modules=["0"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(6, 9, bias)))
    inputs, upstream = torch.randn(shape, requires_grad=True), torch.randn(*shape[:-1], 9)
    trained = [inputs, *(weight for weight in model.parameters() if weight.requires_grad)]

    def run(function):
        with torch.profiler.profile() as profile:
            outputs = function(inputs)
            gradients = torch.autograd.grad(outputs, trained, upstream)
        fused = any(event.name == "rljob::lora_product" for event in profile.events())
        return [outputs, *gradients], fused

    expected, _ = run(model)
    fuse_lora(model)
    for function, fast in (model, False), (torch.compile(model, backend="aot_eager"), True):
        found, fused = run(function)
        assert fused == fast
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, 1e-6)
