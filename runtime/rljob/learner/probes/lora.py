"""Random adapters that show whether a replica applies LoRA on every kind of module."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer

from rljob.api.wire import Probe
from rljob.learner.collectives import Collectives
from rljob.learner.model.forward import DENSE_MASK_TOKENS, Forward
from rljob.learner.model.sharding import full_tensor
from rljob.learner.probes.copies import Copy, score_copies
from rljob.learner.probes.prober import EFFECT_MARGIN, Prober, gap, seeded
from rljob.learner.weights.export import Export
from rljob.learner.weights.lora import PEFT_PREFIX, LoraWeights
from rljob.learner.weights.lora_files import serialise

log = logging.getLogger(__name__)

STRENGTHS = (0.25, 0.5, 1, 2, 4, 8)
"""The size of a probe adapter's change to a weight matrix, relative to the matrix."""


class Candidate(NamedTuple):
    """A random adapter on one kind of module."""

    margin: float
    """By how many tolerances it moves the logprobs."""
    strength: float
    probe: Probe


class LoraProber(Prober):
    def __init__(
        self, forward: Forward, adapter: LoraWeights, max_length: int, shard_group: Collectives
    ) -> None:
        super().__init__(forward, max_length, shard_group)
        self._adapter = adapter
        self._side_by_side = True
        """Whether the model keeps the adapters of several kinds apart in one pass."""

    def verification(self) -> tuple[Probe, list[Export]]:
        """A probe of the base weights, and an adapter with its probe for each kind of target."""
        with self._adapter.reference():
            base = self._score("base weights", self._tokens)
            return base, [self._export(candidate) for candidate in self._search(base)]

    def picture(self) -> Probe | None:
        with self._adapter.reference():
            return super().picture()

    def _search(self, base: Probe) -> list[Candidate]:
        """For each kind, the weakest random adapter that stands out, or else the clearest."""
        best: dict[str, Candidate] = {}
        for strength in STRENGTHS:
            faint = [k for k in self._kinds if k not in best or not best[k].margin >= EFFECT_MARGIN]
            for kinds in self._passes(faint):
                for probe in self._try(base, kinds, strength):
                    candidate = Candidate(gap(probe, base) / probe.tolerance, strength, probe)
                    if probe.subject not in best or candidate.margin > best[probe.subject].margin:
                        best[probe.subject] = candidate
        return [best[kind] for kind in self._kinds]

    def _passes(self, kinds: list[str]) -> Iterator[list[str]]:
        """Share kinds out. An adapter on experts is added to their weights, so it goes alone."""
        room = min(self._forward.budget or DENSE_MASK_TOKENS, DENSE_MASK_TOKENS)
        most = max(1, room // (len(self._tokens) * len(self._nudges)) - 1)
        experts = self._adapter.config["target_parameters"] or ()
        linear = [kind for kind in kinds if kind not in experts]
        yield from (linear[start : start + most] for start in range(0, len(linear), most))
        yield from ([kind] for kind in kinds if kind in experts)

    def _try(self, base: Probe, kinds: list[str], strength: float) -> list[Probe]:
        """Probe a random adapter on each kind. The base weights go along, to show any leak."""
        if len(kinds) > 1 and self._side_by_side:
            self._randomise(kinds, strength)
            modules = [(), *(tuple(self._kinds[kind]) for kind in kinds)]
            copies = [Copy(paths, nudge) for paths in modules for nudge in self._nudges]
            rows = score_copies(self._forward, base.tokens, copies)
            control, *probes = self._probes([base.subject, *kinds], base.tokens, rows)
            if gap(control, base) <= base.tolerance:
                return probes
            log.info("This model mixes the sequences of a batch, so each probe gets its own pass")
            self._side_by_side = False
        probes = []
        for kind in kinds:
            self._randomise([kind], strength)
            probes.append(self._score(kind, base.tokens))
        return probes

    @cached_property
    def _kinds(self) -> dict[str, list[str]]:
        """The adapted modules, by their path within a layer."""
        kinds = defaultdict(list)
        for path, module in sorted(self._model.named_modules(), key=itemgetter(0)):
            if isinstance(module, LoraLayer):
                kind = re.split(r"\.\d+\.", path, maxsplit=1)[1].removesuffix(".base_layer")
                weight = getattr(module, "parameter_name", None)
                kinds[f"{kind}.{weight}" if weight else kind].append(path)
        return kinds

    @cached_property
    def _spreads(self) -> dict[str, float]:
        """The standard deviation of each adapted weight, read from the device in one go."""
        spreads = {}
        for path in (path for paths in self._kinds.values() for path in paths):
            module = self._model.get_submodule(path)
            weight = getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))
            spreads[path] = full_tensor(weight).std()
        return dict(zip(spreads, torch.stack([*spreads.values()]).tolist(), strict=True))

    def _export(self, candidate: Candidate) -> Export:
        probe, kind = candidate.probe, candidate.probe.subject
        if candidate.margin < 2:
            log.warning("Rounding hides %s: verification may pass a replica that ignores it", kind)
        self._randomise([kind], candidate.strength)
        paths = self._kinds[kind]

        # vLLM takes an expert adapter only with both of its weights, so the other goes as zeros.
        modules = tuple(self._prefix(path.removesuffix(".base_layer")) for path in paths)
        views = self._adapter.split(self._adapter.served)
        weights = serialise({n: view.cpu() for n, view in views.items() if n.startswith(modules)})
        config = self._adapter.config
        if kind in (config["target_parameters"] or ()):
            return Export(config | {"target_modules": []}, weights, probe)
        return Export(config | {"target_modules": paths, "target_parameters": None}, weights, probe)

    def _randomise(self, kinds: list[str], strength: float) -> None:
        """Give only these kinds factors, whose scaled product is `strength` times their weights."""
        rank, alpha = self._adapter.config["r"], self._adapter.config["lora_alpha"]
        views = self._adapter.split(self._adapter.served.zero_())
        for kind in kinds:
            generator = seeded(0, self._model.device)
            for path in self._kinds[kind]:
                deviation = (strength * self._spreads[path] * rank**0.5 / alpha) ** 0.5
                for factor in "AB":
                    view = views[f"{self._prefix(path)}lora_{factor}.weight"]
                    view.normal_(std=deviation, generator=generator)

    def _prefix(self, path: str) -> str:
        return self._adapter.in_files(f"{PEFT_PREFIX}{path}.")
