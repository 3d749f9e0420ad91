"""Gated delta networks over a pack, whose state starts anew with each sequence.

transformers lets their convolution, and without its kernels their state too, run on from one
sequence into the next.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.learner.model.packing import Pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sequences:
    """Where a pack's sequences lie. They share no tokens, and any padding counts as one more."""

    positions: Tensor
    bounds: Tensor
    bounds_on_cpu: Tensor
    kernel: Callable[..., Tensor]


class Recurrence:
    """Makes a model's recurrent layers take `sequences`, and chooses their kernel."""

    def __init__(self, model: CausalLM) -> None:
        layers = decoder_layers(model)
        mixers: list[Any] = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
        for mixer in mixers:
            mixer.forward = MethodType(_forward, mixer)
        self._kernel: Callable[..., Tensor] = self._plain
        self.fault: str | None = None
        """Why a GPU runs the plain recurrence, if it does."""
        if mixers:
            module = sys.modules[type(mixers[0]).__module__]
            self._reference = inspect.unwrap(module.torch_chunk_gated_delta_rule)
            if model.device.type == "cuda":
                self._try_fused(mixers[0], model.dtype, model.device)

    def sequences(self, pack: Pack, positions: Tensor) -> Sequences:
        size = np.count_nonzero(pack.readers)
        starts = np.flatnonzero(pack.positions[:size] == 0)
        bounds = torch.from_numpy(np.unique([*starts, size, len(pack.tokens)]))
        return Sequences(positions, bounds.to(positions.device), bounds, self._kernel)

    def _plain(self, sequences: Sequences, *inputs: Tensor) -> Tensor:
        spans = pairwise(sequences.bounds_on_cpu.tolist())
        return torch.cat([self._reference(*(x[:, a:b] for x in inputs))[0] for a, b in spans], 1)

    def _try_fused(self, mixer: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Take fla's kernels if they run both ways, which also tunes them for these heads."""
        bounds, shape = torch.tensor([0, 100, 256]), (1, 256, mixer.num_v_heads)
        sizes = mixer.head_k_dim, mixer.head_k_dim, mixer.head_v_dim
        inputs = [torch.zeros(*shape, size, dtype=dtype) for size in sizes]
        inputs += [torch.zeros(shape), torch.zeros(shape, dtype=dtype)]
        inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
        try:
            output = _fused(Sequences(bounds, bounds.to(device), bounds, _fused), *inputs)
            torch.autograd.grad(output.sum(), inputs)
        except Exception as error:  # Triton and its compilers have errors of their own
            log.warning("The kernels of fla-core failed: going on without them", exc_info=True)
            self.fault = f"the kernels of fla-core for recurrent layers failed ({error!s:.200})"
        else:
            self._kernel = _fused


def _fused(sequences: Sequences, *inputs: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    bounds = {"cu_seqlens": sequences.bounds, "cu_seqlens_cpu": sequences.bounds_on_cpu}
    output: Tensor = chunk_gated_delta_rule(*inputs, **bounds)[0]
    return output


def _forward(
    mixer: Any, hidden_states: Tensor, sequences: Sequences | None = None, **others: Any
) -> Any:
    """The layer's `forward`. Without `sequences` it is transformers' own."""
    if sequences is None:
        return type(mixer).forward(mixer, hidden_states, **others)
    mixed, gate, beta, decay = _project(mixer, hidden_states)
    mixed = functional.silu(_convolve(mixed, mixer.conv1d.weight[:, 0], sequences.positions))
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    query, key, value = (
        tensor.to(hidden_states.dtype).contiguous()
        for tensor in (
            _unit_heads(mixer, query),
            _unit_heads(mixer, key),
            value.unflatten(-1, (-1, mixer.head_v_dim)),
        )
    )
    decay = -mixer.A_log.float().exp() * functional.softplus(decay.float() + mixer.dt_bias)
    output = _delta_rule(sequences, query, key, value, decay, beta.sigmoid())
    output = mixer.norm(output, gate.reshape(output.shape))
    return mixer.out_proj(output.flatten(2))


def _project(mixer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values side by side; the output's gate; the step's size; the decay."""
    if hasattr(mixer, "in_proj_qkv"):
        parts = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
        return tuple(part(hidden) for part in parts)
    *mixed, gate, beta, decay = mixer.fix_query_key_value_ordering(
        mixer.in_proj_qkvz(hidden), mixer.in_proj_ba(hidden)
    )
    return torch.cat([part.flatten(2) for part in mixed], -1), gate, beta, decay


def _convolve(inputs: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """A causal convolution in float32 that reaches no further back than a sequence's start."""
    total = inputs.float() * weight[:, -1]
    for back in range(1, weight.shape[1]):
        earlier = functional.pad(inputs, (0, 0, back, 0))[:, :-back]
        total = total + (earlier * (positions >= back)[:, None]).float() * weight[:, -1 - back]
    return total


def _unit_heads(mixer: Any, inputs: Tensor) -> Tensor:
    """Split into heads of length 1, one for each head of the values."""
    heads: Tensor = inputs.unflatten(-1, (-1, mixer.head_k_dim))
    heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return heads.repeat_interleave(mixer.num_v_heads // mixer.num_k_heads, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _delta_rule(sequences: Sequences, *inputs: Tensor) -> Tensor:
    """Kept out of compiled code, which would be compiled again for each number of sequences."""
    return sequences.kernel(sequences, *inputs)
