"""A version of full weights that shows whether a swap reaches every kind of tensor."""

import contextlib
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from rljob.core.learner import Probes, Strength, Strengths, Weights
from rljob.learner.collectives import Collectives
from rljob.learner.model.forward import Forward
from rljob.learner.probes.prober import EFFECT_MARGIN, Experiment, Prober, gap, seeded
from rljob.learner.weights.full import FullWeights
from rljob.learner.weights.full_export import Alteration

log = logging.getLogger(__name__)

WEAKEST, STRONGEST = 1 / 64, 4
"""The size of the noise, relative to its tensor."""
SMALLEST_SCALE = 0.02
"""Stands for the size of a tensor that is near zero, as biases and some norms are."""
STRIDE = 17
"""Only every so manyth number of a matrix gets noise, so that the patch away from it is small."""
ROUNDS = 3
"""Of the search for each kind on its own."""
REFINEMENTS = 2
"""The most rounds that follow, for all kinds together."""
SCALES = (1, 0.6, 0.35)
"""Noise in all kinds can make a model so erratic that rounding hides each. So less is tried."""
BALANCE = 2
"""The largest factor by which a refinement moves one kind's strength against the others'."""
CLEAR_MARGIN = 3
"""If the lack of any one kind shows by so many tolerances, the noise is good enough."""
Noise = dict[str, float]
"""A strength for each kind."""


class FullProber(Prober):
    """Probes the policy with noise in all kinds at once, each of which matters to the result."""

    def __init__(
        self, forward: Forward, weights: FullWeights, max_length: int, shard_group: Collectives
    ) -> None:
        super().__init__(forward, max_length, shard_group)
        self._kind_of = {
            name: re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in weights.shapes
        }
        self._kinds: dict[str, list[str]] = defaultdict(list)
        """The parameters, by their name within a layer."""
        for name, kind in self._kind_of.items():
            self._kinds[kind].append(name)

    def verification(self, export: Callable[[Alteration], Weights], known: Strengths) -> Probes:
        """`export` writes the model, with each tensor altered."""
        if probes := self._recheck(known):
            strengths = known
        else:
            probes = self._refine(self._search())
            strengths = probes.strengths
        if faint := [kind for kind, one in probes.strengths.items() if one.margin < 2]:
            hidden = ", ".join(faint)
            log.warning("Rounding hides %s: verification may pass a swap without it", hidden)

        def noisy(name: str, weight: Tensor) -> Tensor:
            return _add_noise(name, strengths[self._kind_of[name]].value, weight.clone())

        return probes._replace(model=export(noisy), strengths=strengths)

    def _recheck(self, known: Strengths) -> Probes | None:
        """The probes with an earlier attempt's noise, if that still stands out."""
        if known.keys() != self._kinds.keys():
            return None
        for probes in self._probe([{kind: one.value for kind, one in known.items()}]):
            if all(_still_shows(known[kind], probes.strengths[kind]) for kind in known):
                return probes
        return None

    def _search(self) -> Noise:
        """For each kind, about the weakest noise that stands out on its own."""
        noise, plain = dict.fromkeys(self._kinds, WEAKEST), None
        unsettled = list(noise)
        for _ in range(ROUNDS):
            experiments = [self._with(kind, {kind: noise[kind]}) for kind in unsettled]
            if plain:
                found = self._run(experiments)
            else:
                (plain,), *found = self._run([self._with("the policy", {}), *experiments])
            for (probe,) in found:
                margin, tried = gap(probe, plain) / plain.tolerance, noise[kind := probe.subject]
                # The effect grows about as the noise does.
                noise[kind] = _within(tried * min(EFFECT_MARGIN / (margin or 1e-9), 8))
                if 0.8 < noise[kind] / tried < 1.25:
                    unsettled.remove(kind)
        return noise

    def _refine(self, noise: Noise) -> Probes:
        """The probes with this noise, or with a variation of it in which the kinds are clearer."""
        (best,) = self._probe([noise], tentative=False)
        for _ in range(REFINEMENTS):
            margins = [one.margin for one in best.strengths.values()]
            if min(margins) >= CLEAR_MARGIN:
                break
            usual = statistics.median(margins)
            even = {
                kind: one.value * min(max(usual / (one.margin or 1e-9), 1 / BALANCE), BALANCE)
                for kind, one in best.strengths.items()
            }
            noises = [{k: _within(one * scale) for k, one in even.items()} for scale in SCALES]
            before, best = best, max([best, *self._probe(noises)], key=_clarity)
            if best is before:  # the next round would try the same again
                break
        return best

    def _probe(self, noises: list[Noise], *, tentative: bool = True) -> list[Probes]:
        """Probe the policy with each noise, and with all of that but one kind's."""
        groups = []
        for noise in noises:
            whole = self._with("weights with noise", noise)
            lacking = [self._with(kind, noise | {kind: 0}) for kind in self._kinds]
            groups.append([whole, *lacking, *self._picture(whole.trials[0].changes)])
        found = iter(self._run([one for group in groups for one in group], tentative=tentative))
        results = []
        for noise, group in zip(noises, groups, strict=True):
            if all(each := [next(found) for _ in group]):
                noisy, *others = (probe for (probe,) in each)
                without, picture = tuple(others[: len(noise)]), others[len(noise) :]
                strengths = {
                    one.subject: Strength(noise[one.subject], gap(one, noisy) / noisy.tolerance)
                    for one in without
                }
                results.append(
                    Probes(noisy, [], next(iter(picture), None), None, without, strengths)
                )
        return results

    def _with(self, subject: str, noise: Noise) -> Experiment:
        changes = {
            name: partial(_with_noise, name, strength)
            for kind, strength in noise.items()
            if strength
            for name in self._kinds[kind]
        }
        return self._experiment(subject, self._tokens, changes)


def _within(strength: float) -> float:
    return min(max(strength, WEAKEST), STRONGEST)


def _still_shows(before: Strength, now: Strength) -> bool:
    """Whether a kind that showed still does. Any update moves a margin by up to a third."""
    return before.margin < 1 or now.margin >= min(before.margin, CLEAR_MARGIN) / 2


def _clarity(probes: Probes) -> float:
    """Higher if the kinds stand out more, the faintest above all."""
    return sum(math.sqrt(min(one.margin, CLEAR_MARGIN)) for one in probes.strengths.values())


def _places(weight: Tensor) -> Tensor:
    return torch.arange(0, weight.numel(), STRIDE if weight.ndim > 1 else 1, device=weight.device)


def _add_noise(name: str, strength: float, weight: Tensor) -> Tensor:
    """Add noise to a whole tensor, in place. It is the same at every call."""
    values = weight.take(places := _places(weight)).float()
    scale = values.square().mean().sqrt().clamp(min=SMALLEST_SCALE)
    scale *= strength * (weight.numel() / len(values)) ** 0.5
    noise = torch.randn(len(values), generator=seeded(name, weight.device), device=weight.device)
    return weight.put_(places, (values + noise * scale).to(weight.dtype))


@contextlib.contextmanager
def _with_noise(name: str, strength: float, weight: Tensor) -> Iterator[None]:
    before = weight.take(_places(weight))
    try:
        _add_noise(name, strength, weight)
        yield
    finally:
        weight.put_(_places(weight), before)
