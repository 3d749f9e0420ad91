"""LoRA layers for compiled code, which move less memory than PEFT's own.

PEFT makes the base's product and the adapter's apart, and then scales and adds them, each step a
pass over the whole output. Here the large product is added to the small one as it is computed.
"""

from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from rljob.learner.model.loading import CausalLM


def fuse_lora(model: CausalLM) -> None:
    """Give the model's plain LoRA layers the fused product, wherever they are being compiled."""
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) is nn.Linear:
            module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(layer: Any, inputs: Tensor) -> Any:
    if not torch.compiler.is_compiling():
        return lora.Linear.forward(layer, inputs)
    base, first, second = layer.base_layer, layer.lora_A.default, layer.lora_B.default
    factors = base.weight.T, first.weight.T, second.weight.T
    outputs, _ = _product(inputs.flatten(0, -2), *factors, layer.scaling["default"])
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    return outputs if base.bias is None else outputs + base.bias


@torch.library.custom_op("rljob::lora_product", mutates_args=())
def _product(x: Tensor, w: Tensor, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`x @ (w + scale * a @ b)` and `scale * x @ a`. As an operator, Inductor leaves it whole."""
    low = (x @ a).mul_(scale)
    return (low @ b).addmm_(x, w), low


@_product.register_fake
def _shapes(x: Tensor, w: Tensor, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], w.shape[1]), x.new_empty(x.shape[0], a.shape[1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *matrices, ctx.scale = inputs
    ctx.save_for_backward(*matrices, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, w, a, b, low = ctx.saved_tensors
    of_x, of_low = _product(gradient, w.T, b.T, a.T, ctx.scale)
    return of_x, None, (of_low.T @ x).T, (gradient.T @ low).T, None


_product.register_autograd(_backward, setup_context=_keep)
