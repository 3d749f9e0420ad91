"""The losses, token by token. p is the trainer's probability, q the sampler's, and r = p / q."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rljob.api.training import Loss

MAX_LOG_RATIO = 20.0
"""The limit of ln r. Even a masked infinity would give NaN."""
TokenLosses = tuple[Tensor, Tensor]
"""Each token's loss, and whether it was clipped or dropped."""


@dataclass(frozen=True)
class LossInputs:
    """A loss's inputs, with an entry for each trained token."""

    log_p: Tensor
    log_q: Tensor
    advantages: Tensor
    owners: Tensor
    """The token's sequence, counted from 0."""

    @property
    def log_ratio(self) -> Tensor:
        return self.log_p - self.log_q


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def divergence(log_ratio: Tensor) -> Tensor:
    """r - 1 - ln r: an estimate of the KL divergence that is never negative."""
    limited = log_ratio.clamp(max=MAX_LOG_RATIO)
    return limited.expm1() - limited


def masked_ratio(tokens: LossInputs, low: float, high: float) -> TokenLosses:
    change = tokens.log_p.exp() - tokens.log_q.exp()
    dropped = (change < -low) | (change > high)
    return -tokens.advantages * ratio(tokens.log_ratio) * ~dropped, dropped


def grpo(tokens: LossInputs, low: float, high: float) -> TokenLosses:
    return _clipped(ratio(tokens.log_ratio), tokens.advantages, low, high)


def cispo(tokens: LossInputs, low: float, high: float) -> TokenLosses:
    exact = ratio(tokens.log_ratio).detach()
    weight = exact.clamp(1 - low, 1 + high)
    return -tokens.advantages * weight * tokens.log_p, weight != exact


def gspo(tokens: LossInputs, low: float, high: float) -> TokenLosses:
    def per_sequence(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, tokens.owners, values)[tokens.owners]

    mean = per_sequence(tokens.log_ratio) / per_sequence(torch.ones_like(tokens.log_q))
    return _clipped(ratio(mean), tokens.advantages, low, high)


def _clipped(ratios: Tensor, advantages: Tensor, low: float, high: float) -> TokenLosses:
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.where(held > free, held, free), held > free


LOSSES = {
    "MaskedRatio": (masked_ratio, 0.3, 0.3),
    "GRPO": (grpo, 0.2, 0.2),
    "CISPO": (cispo, 1.0, 4.0),
    "GSPO": (gspo, 0.2, 0.2),
}
"""Each loss with its default clipLow and clipHigh."""


def policy_loss(settings: Loss, tokens: LossInputs) -> TokenLosses:
    function, low, high = LOSSES[settings.name]
    return function(tokens, settings.clip_low or low, settings.clip_high or high)
