"""A version of full weights that shows whether a swap reaches every kind of tensor."""

import logging
import re
import zlib
from collections import defaultdict
from collections.abc import Callable

import torch

from rljob.api.wire import Probe
from rljob.core.learner import Probes, Weights
from rljob.learner.collectives import Collectives
from rljob.learner.model.forward import Forward
from rljob.learner.probes.prober import EFFECT_MARGIN, Prober, gap, seeded
from rljob.learner.weights.full import FullWeights

log = logging.getLogger(__name__)

WEAKEST, STRONGEST = 1 / 64, 4
"""The size of the noise, relative to its tensor."""
SMALLEST_SCALE = 0.02
"""Stands for the size of a tensor that is near zero, as biases and some norms are."""
STRIDE = 17
"""Only every so manyth number of a matrix gets noise, so that the patch away from it is small."""


class FullProber(Prober):
    """Probes the policy with noise in all kinds at once, each of which matters to the result."""

    def __init__(
        self, forward: Forward, weights: FullWeights, max_length: int, shard_group: Collectives
    ) -> None:
        super().__init__(forward, max_length, shard_group)
        self._weights = weights
        self._kinds: dict[str, list[str]] = defaultdict(list)
        """The parameters, by their name within a layer."""
        for name in weights.shapes:
            self._kinds[re.split(r"\.\d+\.", name, maxsplit=1)[-1]].append(name)

    def verification(self, export: Callable[[], Weights]) -> Probes:
        """`export` writes the model as it is when called."""
        try:
            plain = self._score("the policy", self._tokens)
            strengths = {kind: self._search(kind, plain) for kind in self._kinds}
            for kind, strength in strengths.items():
                self._add_noise(kind, strength)
            noisy = self._score("weights with noise", self._tokens)
            without = tuple(self._with(kind, 0, then=strengths[kind]) for kind in self._kinds)
            if faint := [one.subject for one in without if gap(one, noisy) < 2 * noisy.tolerance]:
                hidden = ", ".join(faint)
                log.warning("Rounding hides %s: verification may pass a swap without it", hidden)
            return Probes(noisy, [], self.picture(), export(), without)
        finally:
            self._weights.refresh()

    def _search(self, kind: str, plain: Probe) -> float:
        """About the weakest noise that stands out, or else the strongest."""
        strength = WEAKEST
        while strength < STRONGEST:
            margin = gap(self._with(kind, strength, then=0), plain) / plain.tolerance
            if margin >= EFFECT_MARGIN:
                break
            # The effect grows about as the noise does.
            factor = min(max(1.2 * EFFECT_MARGIN / (margin or 1e-9), 1.5), 8)
            strength = min(strength * factor, STRONGEST)
        return strength

    def _with(self, kind: str, strength: float, *, then: float) -> Probe:
        """Probe with this much noise in one kind, and leave it with `then`."""
        self._add_noise(kind, strength)
        probe = self._score(kind, self._tokens)
        self._add_noise(kind, then)
        return probe

    def _add_noise(self, kind: str, strength: float) -> None:
        """Serve this kind's master weights with noise, which is the same at every call."""
        weights, masters = self._weights, self._weights.split(self._weights.master)
        seed = zlib.crc32(kind.encode()) + self._shard_group.rank
        generator = seeded(seed, weights.master.device)
        for name in self._kinds[kind]:
            part = masters[name]
            if strength:
                stride = STRIDE if len(weights.shapes[name]) > 1 else 1
                chosen = (part := part.clone())[::stride]
                scale = chosen.square().mean().sqrt().clamp(min=SMALLEST_SCALE)
                noise = torch.randn(len(chosen), generator=generator, device=part.device)
                chosen += noise * scale * strength * stride**0.5
            weights.serve(name, part)
