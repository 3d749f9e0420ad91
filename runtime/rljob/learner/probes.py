"""Logprobs that only a replica with the right weights can reproduce."""

import logging
import re
from collections import defaultdict
from operator import itemgetter
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from rljob.api.wire import Probe
from rljob.learner.collectives import Collectives
from rljob.learner.model.forward import Forward
from rljob.learner.model.sharding import full_tensor
from rljob.learner.weights.export import Export
from rljob.learner.weights.lora import PEFT_PREFIX, LoraWeights
from rljob.learner.weights.lora_files import serialise

log = logging.getLogger(__name__)

LENGTH = 64
LONGEST_CHECK = 256
COMMON_TOKENS = 10_000
"""Probes draw from the start of the vocabulary, where tokens are well trained."""
FLOAT32_TOLERANCE = 1e-3
BFLOAT16_FLOOR = 0.02
NOISE_QUANTILE = 2 / 3
"""Where noise is measured. The median is unsteady if half the tokens are near certain."""
NOISE_MARGIN = 3
"""A tolerance is this many times the rounding noise that we measure."""
EFFECT_MARGIN = 6
"""A probe adapter should move the logprobs by this many tolerances, so half its scale shows too."""
STRENGTHS = (0.25, 0.5, 1, 2, 4, 8)
"""The size of a probe adapter's change to a weight matrix, relative to the matrix."""


class Probes:
    def __init__(
        self, forward: Forward, adapter: LoraWeights, max_length: int, shard_group: Collectives
    ) -> None:
        """`shard_group` spans the ranks that hold the model's shards."""
        self._shard_group = shard_group
        self._forward, self._model, self._adapter = forward, forward.model, adapter
        room = max_length - 1  # vLLM scores a prompt only if a token fits after it.
        self._longest = min(LONGEST_CHECK, room)
        common = min(self._model.get_input_embeddings().num_embeddings, COMMON_TOKENS)
        drawn = torch.randint(common // 8, common * 7 // 8, [LENGTH], generator=_seeded(0))
        self._tokens: list[int] = drawn[:room].tolist()

    def verification(self) -> tuple[Probe, list[Export]]:
        """A probe of the base weights, and an adapter with its probe for each kind of target."""
        with self._adapter.zeroed():
            base = self._score("base weights", self._tokens)
            return base, [self._probe_adapter(base, *kind) for kind in self._kinds().items()]

    def check(self, tokens: list[int]) -> Probe:
        """A probe of the adapter as it is. Too few tokens for a steady median are filled up."""
        tokens = tokens[-self._longest :]
        return self._score("the trained adapter", tokens + self._tokens[len(tokens) :])

    def _score(self, subject: str, tokens: list[int]) -> Probe:
        exact = self._forward.sequence_logprobs(tokens)
        tolerance = FLOAT32_TOLERANCE
        if self._model.dtype != torch.float32:
            gaps = torch.cat([self._rounded_otherwise(tokens, seed) - exact for seed in (0, 1)])
            noise = float(gaps.abs().quantile(NOISE_QUANTILE))
            tolerance = max(BFLOAT16_FLOOR, NOISE_MARGIN * noise)
        probe = Probe(subject=subject, tokens=tokens, logprobs=exact.tolist(), tolerance=tolerance)
        # The probe decides how many more passes follow, so all ranks must have the same.
        return self._shard_group.broadcast_object(probe)

    def _rounded_otherwise(self, tokens: list[int], seed: int) -> Tensor:
        """Score as another correct implementation might, its choice of experts included.

        Nudging the embeddings' last bit makes every later rounding fall anew.
        """

        def nudge(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            noise = torch.randn(embeddings.shape, generator=_seeded(seed)).to(embeddings.device)
            nudged = embeddings * (1 + noise * torch.finfo(embeddings.dtype).eps / 2)
            return nudged.to(embeddings.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return self._forward.sequence_logprobs(tokens)

    def _kinds(self) -> dict[str, list[str]]:
        """The adapted modules, by their path within a layer."""
        kinds = defaultdict(list)
        for path, module in sorted(self._model.named_modules(), key=itemgetter(0)):
            if isinstance(module, LoraLayer):
                kind = re.split(r"\.\d+\.", path, maxsplit=1)[1].removesuffix(".base_layer")
                weight = getattr(module, "parameter_name", None)
                kinds[f"{kind}.{weight}" if weight else kind].append(path)
        return kinds

    def _probe_adapter(self, base: Probe, kind: str, paths: list[str]) -> Export:
        """The weakest random adapter on these modules that stands out, or else the clearest."""
        trials = []
        for strength in STRENGTHS:
            self._randomise(paths, strength)
            probe = self._score(kind, base.tokens)
            effect = (torch.tensor(probe.logprobs) - torch.tensor(base.logprobs)).abs().median()
            trials.append((float(effect) / probe.tolerance, strength, probe))
            if effect >= EFFECT_MARGIN * probe.tolerance:
                break
        margin, strength, probe = max(trials, key=itemgetter(0))
        if margin < 2:
            log.warning("Rounding hides %s: verification may pass a replica that ignores it", kind)
        self._randomise(paths, strength)

        # vLLM takes an expert adapter only with both of its weights, so the other goes as zeros.
        modules = tuple(self._prefix(path.removesuffix(".base_layer")) for path in paths)
        views = self._adapter.split(self._adapter.served)
        weights = serialise({n: view.cpu() for n, view in views.items() if n.startswith(modules)})
        self._adapter.served.zero_()
        config = self._adapter.config
        if kind in (config["target_parameters"] or ()):
            return Export(config | {"target_modules": []}, weights, probe)
        return Export(config | {"target_modules": paths, "target_parameters": None}, weights, probe)

    def _randomise(self, paths: list[str], strength: float) -> None:
        """Give these modules factors whose scaled product is `strength` times their weights."""
        rank, alpha = self._adapter.config["r"], self._adapter.config["lora_alpha"]
        views = self._adapter.split(self._adapter.served)
        generator = _seeded(0, self._model.device)
        for path in paths:
            module = self._model.get_submodule(path)
            weight = getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))
            deviation = (strength * float(full_tensor(weight).std()) * rank**0.5 / alpha) ** 0.5
            for factor in "AB":
                view = views[f"{self._prefix(path)}lora_{factor}.weight"]
                view.normal_(std=deviation, generator=generator)

    def _prefix(self, path: str) -> str:
        return self._adapter.in_files(f"{PEFT_PREFIX}{path}.")


def _seeded(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
