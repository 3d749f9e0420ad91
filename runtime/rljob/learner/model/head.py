"""From final hidden states to the logprobs of given tokens, a chunk of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rljob.core.inputs import Candidates
from rljob.learner.model.loading import CausalLM

CHUNK = 2048
SMALL_CHUNK = 256
Entropy = Literal["measured", "trained"] | None
"""Whether entropies are wanted, and if so, whether with a gradient."""


@dataclass(frozen=True)
class Targets:
    """The tokens to score, and the distribution that each was drawn from."""

    ids: Tensor
    temperature: float
    candidates: Candidates | None = None

    def kept(self, start: int, rows: int, vocabulary: int) -> Tensor | None:
        """A mask over the logits of `rows` tokens from `start` on. Rows of padding keep all."""
        if not self.candidates:
            return None
        device, counts = self.ids.device, self.candidates.counts[start : start + rows]
        first = int(self.candidates.counts[:start].sum())
        ids = torch.from_numpy(self.candidates.ids[first : first + int(counts.sum())]).to(device)
        owners = torch.repeat_interleave(torch.from_numpy(counts).to(device), output_size=len(ids))
        kept = torch.zeros(rows, vocabulary, dtype=torch.bool, device=device)
        kept[owners, ids] = True
        kept[len(counts) :] = True
        return kept


class Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None = None
    """Of the distribution at each token, in nats, if it was asked for."""


class OutputHead:
    """The model's output layer, with its family's scaling and cap.

    If the layer is frozen, the gradient of a logprob or an entropy is one vector. We work it out
    while the chunk's logits exist, and need neither keep them nor compute them again. The layer's
    own gradient depends on the loss, so for that the backward pass computes each chunk again.
    """

    def __init__(self, model: CausalLM) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[list[Tensor], list[Tensor]]]:
        return torch.compile(self._score, dynamic=False)

    def scores(
        self, hidden: Tensor, targets: Targets, *, entropy: Entropy, compiled: bool
    ) -> Scores:
        count, with_grad = len(hidden), hidden.requires_grad
        # Uncompiled, a chunk takes several times the memory, which probes must not need.
        chunk = CHUNK if hidden.is_cuda and (compiled or with_grad) else SMALL_CHUNK
        trained = with_grad and self._layer.weight.requires_grad
        known = with_grad and not trained

        def score(number: int, states: Tensor, ids: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            kept = targets.kept(number * chunk, len(ids), self._layer.out_features)
            given = states, ids, kept, targets.temperature, entropy, known
            return (self._compiled if compiled else self._score)(*given)

        run = partial(checkpoint, score, use_reentrant=False) if trained else score
        with torch.set_grad_enabled(trained):
            padding = -count % chunk if compiled else 0
            states = functional.pad(hidden, (0, 0, 0, padding)).split(chunk)
            pairs = zip(states, functional.pad(targets.ids, (0, padding)).split(chunk), strict=True)
            chunks = [run(number, *pair) for number, pair in enumerate(pairs)]
        values, gradients = (
            [torch.cat(parts)[:count] for parts in zip(*side, strict=True)]
            for side in zip(*chunks, strict=True)
        )
        attach: Any = _KnownGradient.apply
        for index, gradient in enumerate(gradients):
            values[index] = attach(hidden, values[index], gradient)
        return Scores(*values)

    def _score(
        self,
        hidden: Tensor,
        targets: Tensor,
        kept: Tensor | None,
        temperature: float,
        entropy: Entropy,
        with_grad: bool,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A chunk's logprobs and any entropies, and the gradients of those that are trained."""
        logits = self._layer(hidden).float() * self._scale
        derivative = self._scale / temperature
        if self._cap:
            squashed = torch.tanh(logits / self._cap)
            logits, derivative = squashed * self._cap, derivative * (1 - squashed**2)
        logits = _sampled_from(logits, kept, temperature)
        total = logits.logsumexp(-1, keepdim=True)
        values, gradients = [(logits.gather(1, targets[:, None]) - total).squeeze(1)], []
        if entropy == "measured":
            values.append(_measured_entropy(logits - total))
        if with_grad:
            chosen = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
            gradients.append(chosen.float() - (logits - total).exp())
        if entropy == "trained":
            terms = _entropy_terms(logits - total)
            values.append(terms.sum(-1))
            if with_grad:
                gradients.append(terms - (logits - total).exp() * values[-1][:, None])
        weight = self._layer.weight
        return values, [(part * derivative).to(hidden.dtype) @ weight for part in gradients]


def plain_scores(logits: Tensor, targets: Targets, *, entropy: Entropy) -> Scores:
    """The same by autograd, from logits that the model's own head has made."""
    chunks = []
    pairs = zip(logits.split(SMALL_CHUNK), targets.ids.split(SMALL_CHUNK), strict=True)
    for number, (chunk, ids) in enumerate(pairs):
        kept = targets.kept(number * SMALL_CHUNK, *chunk.shape)
        logprobs = _sampled_from(chunk.float(), kept, targets.temperature).log_softmax(-1)
        chunks.append(values := [logprobs.gather(1, ids[:, None]).squeeze(1)])
        if entropy == "measured":
            values.append(_measured_entropy(logprobs))
        elif entropy == "trained":
            values.append(_entropy_terms(logprobs).sum(-1))
    return Scores(*map(torch.cat, zip(*chunks, strict=True)))


def _sampled_from(logits: Tensor, kept: Tensor | None, temperature: float) -> Tensor:
    """The logits as the sampler had them."""
    return (logits if kept is None else logits.masked_fill(~kept, -torch.inf)) / temperature


def _entropy_terms(logprobs: Tensor) -> Tensor:
    """-p ln p, which is 0 for a token that was left out."""
    return -logprobs.exp() * logprobs.nan_to_num(neginf=0.0)


def _measured_entropy(logprobs: Tensor) -> Tensor:
    """Each row's entropy with no gradient, which lets it take less memory."""
    logprobs = logprobs.detach()
    return -logprobs.exp().mul_(logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)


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
