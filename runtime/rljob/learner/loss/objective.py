"""A pack's loss and metrics, token by token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rljob.api.training import Loss
from rljob.learner.loss.builtin import divergence, ratio
from rljob.learner.loss.function import LossFunction
from rljob.learner.model.forward import Forward
from rljob.learner.model.head import Entropy
from rljob.learner.model.packing import Pack
from rljob.learner.weights.trainable import Trainable

TOKEN_METRICS = (
    *("mismatchKL", "meanRatio", "kl", "entropy"),
    *("clippedFraction", "clippedLowFraction", "clippedHighFraction"),
)


@dataclass(frozen=True)
class Objective:
    """Cross-entropy for demonstrations, and else the policy loss with its penalty and bonus."""

    settings: Loss
    function: LossFunction
    temperature: float
    weights: Trainable
    forward: Forward

    def __call__(self, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
        """Each trained token's loss, and its value of some of `TOKEN_METRICS`."""
        forward, settings, base = self.forward, self.settings, None
        if pack.supervised:
            return -forward.logprobs(pack, 1.0), {}
        if settings.kl_coefficient:
            with torch.no_grad(), self.weights.reference():
                base = forward.logprobs(pack, self.temperature)
        wanted = bool(settings.entropy_coefficient) or "entropy" in self.function.inputs
        kind: Entropy = "trained" if wanted else "measured"
        log_p, entropy = forward.scores(pack, self.temperature, entropy=kind)
        assert entropy is not None
        log_q = forward.tensor(pack.logprobs)
        values = {"mismatchKL": divergence(log_p - log_q)}
        if not pack.weights.any():  # It teaches nothing, and the user's loss might make a NaN.
            return log_p, values
        values |= {"meanRatio": ratio(log_p - log_q), "entropy": entropy}
        loss, clipped = self.function(
            log_p=log_p,
            log_q=log_q,
            advantages=forward.tensor(pack.advantages),
            owners=forward.tensor(pack.owners),
            entropy=entropy,
        )
        if clipped is not None:
            high = clipped > 0 if clipped.dtype == torch.int8 else log_p > log_q
            values["clippedFraction"] = clipped = clipped.float().abs()
            values["clippedLowFraction"] = clipped * ~high
            values["clippedHighFraction"] = clipped * high
        if base is not None:
            values["kl"] = divergence(base - log_p)
            loss = loss + settings.kl_coefficient * values["kl"]
        if settings.entropy_coefficient:
            loss = loss - settings.entropy_coefficient * entropy
        return loss, values
