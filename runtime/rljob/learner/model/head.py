"""From final hidden states to the logprobs of given tokens, a chunk of logits at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rljob.learner.model.loading import CausalLM

CHUNK = 2048
SMALL_CHUNK = 256


class OutputHead:
    """The model's output layer, with its family's scaling and cap.

    The layer is frozen, so a logprob's gradient is one vector. We work it out while the chunk's
    logits exist, and need neither keep them nor compute them again.
    """

    def __init__(self, model: CausalLM) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[Tensor, Tensor | None]]:
        return torch.compile(self._score, dynamic=False)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, *, compiled: bool = False
    ) -> Tensor:
        count, with_grad = len(targets), hidden.requires_grad
        # Uncompiled, a chunk takes several times the memory, which probes must not need.
        chunk = CHUNK if hidden.is_cuda and (compiled or with_grad) else SMALL_CHUNK
        with torch.no_grad():
            padding = -count % chunk if compiled else 0
            chunks = zip(
                functional.pad(hidden, (0, 0, 0, padding)).split(chunk),
                functional.pad(targets, (0, padding)).split(chunk),
                strict=True,
            )
            score = self._compiled if compiled else self._score
            values, grads = zip(*(score(*c, temperature, with_grad) for c in chunks), strict=True)
        logprobs = torch.cat(values)[:count]
        if with_grad:
            attach: Any = _KnownGradient.apply
            logprobs = attach(hidden, logprobs, torch.cat(grads)[:count])
        return logprobs

    def _score(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits = self._layer(hidden).float() * self._scale
        derivative = self._scale / temperature
        if self._cap:
            squashed = torch.tanh(logits / self._cap)
            logits, derivative = squashed * self._cap, derivative * (1 - squashed**2)
        logits = logits / temperature
        total = logits.logsumexp(-1, keepdim=True)
        logprobs = (logits.gather(1, targets[:, None]) - total).squeeze(1)
        if not with_grad:
            return logprobs, None
        chosen = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        gradients = (chosen.float() - (logits - total).exp()) * derivative
        return logprobs, gradients.to(hidden.dtype) @ self._layer.weight


class _KnownGradient(torch.autograd.Function):
    """Attaches values to the autograd graph, with a gradient that is already known."""

    @staticmethod
    def forward(ctx: Any, _inputs: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (gradients,) = ctx.saved_tensors
        return (gradient[:, None] * gradients).to(gradients.dtype), None, None
