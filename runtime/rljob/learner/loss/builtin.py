"""The built-in losses. p is the trainer's probability, q the sampler's, and r = p / q.

They have the signature of `training.loss.function`: each tensor has an entry for each trained token
of a micro-batch, and `owners` gives the token's sequence, counted from 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
"""The limit of ln r. Even a masked infinity would give NaN."""
TokenLosses = tuple[Tensor, Tensor]
"""Each token's loss, and whether it was clipped or dropped. As int8, its sign is the side."""


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def divergence(log_ratio: Tensor) -> Tensor:
    """r - 1 - ln r: an estimate of the KL divergence that is never negative."""
    limited = log_ratio.clamp(max=MAX_LOG_RATIO)
    return limited.expm1() - limited


def masked_ratio(
    log_p: Tensor, log_q: Tensor, advantages: Tensor, clip_low: float = 0.3, clip_high: float = 0.3
) -> TokenLosses:
    change = log_p.exp() - log_q.exp()
    dropped = (change < -clip_low) | (change > clip_high)
    return -advantages * ratio(log_p - log_q) * ~dropped, dropped


def grpo(
    log_p: Tensor, log_q: Tensor, advantages: Tensor, clip_low: float = 0.2, clip_high: float = 0.2
) -> TokenLosses:
    return _clipped(ratio(log_p - log_q), advantages, clip_low, clip_high)


def cispo(
    log_p: Tensor, log_q: Tensor, advantages: Tensor, clip_low: float = 1.0, clip_high: float = 4.0
) -> TokenLosses:
    exact = ratio(log_p - log_q).detach()
    weight = exact.clamp(1 - clip_low, 1 + clip_high)
    return -advantages * weight * log_p, weight != exact


def gspo(
    log_p: Tensor,
    log_q: Tensor,
    advantages: Tensor,
    owners: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> TokenLosses:
    def per_sequence(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, owners, values)[owners]

    mean = per_sequence(log_p - log_q) / per_sequence(torch.ones_like(log_q))
    # The gradient goes through each token by itself, whose advantage a teacher may have changed.
    ratios = ratio(mean.detach() + log_p - log_p.detach())
    loss, clipped = _clipped(ratios, advantages, clip_low, clip_high)
    return loss, (clipped * mean.sign()).to(torch.int8)


def _clipped(ratios: Tensor, advantages: Tensor, low: float, high: float) -> TokenLosses:
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.where(held > free, held, free), held > free


LOSSES: dict[str, Callable[..., TokenLosses]] = {
    "MaskedRatio": masked_ratio,
    "GRPO": grpo,
    "CISPO": cispo,
    "GSPO": gspo,
}
