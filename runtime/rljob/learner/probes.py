"""Logprobs that only a replica with the right weights can reproduce."""

import hashlib
import io
import logging
import re
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import PIL.Image
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from rljob.api.wire import Probe
from rljob.core.inputs import Image, Images, PlacedImage, data_url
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
AFTER_PICTURE = 16
"""Only so many tokens follow a picture, as it moves the first ones most."""
STRENGTHS = (0.25, 0.5, 1, 2, 4, 8)
"""The size of a probe adapter's change to a weight matrix, relative to the matrix."""


class Prober:
    """Makes the probes."""

    def __init__(
        self, forward: Forward, adapter: LoraWeights, max_length: int, shard_group: Collectives
    ) -> None:
        """`shard_group` spans the ranks that hold the model's shards."""
        self._shard_group = shard_group
        self._forward, self._model, self._adapter = forward, forward.model, adapter
        room = max_length - 1  # vLLM scores a prompt only if a token fits after it.
        self._room, self._longest = room, min(LONGEST_CHECK, room)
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

    def picture(self) -> Probe | None:
        """A probe of the base weights on a picture, if the model takes one and one fits."""
        if not (encoder := self._forward.encoder):
            return None
        processor, image = encoder.processor, _test_picture()
        head, special = processor.tokens(image), processor.tokenizer.added_tokens_decoder
        tail = [token for token in self._tokens if token not in special][:AFTER_PICTURE]
        if len(head) + len(tail) > self._room:
            log.warning("A picture does not fit model.maxLength, so verification has none")
            return None
        places = np.flatnonzero(np.array(head) == processor.placeholder)
        images = (PlacedImage(image, int(places[0]), int(places[-1]) + 1),)
        with self._adapter.zeroed():
            probe = self._score("a picture", head + tail, images, last=len(tail))
        unexpanded = [processor.mark_id, *tail]
        return probe.model_copy(update={"image": data_url(image.data), "unexpanded": unexpanded})

    def _score(self, subject: str, tokens: list[int], images: Images = (), last: int = 0) -> Probe:
        """A probe of the `last` tokens, or by default of all."""
        exact = self._forward.sequence_logprobs(tokens, images)[-last:]
        tolerance = FLOAT32_TOLERANCE
        if self._model.dtype != torch.float32:
            others = (self._rounded_otherwise(tokens, images, seed)[-last:] for seed in (0, 1))
            gaps = torch.cat([other - exact for other in others])
            noise = float(gaps.abs().quantile(NOISE_QUANTILE))
            tolerance = max(BFLOAT16_FLOOR, NOISE_MARGIN * noise)
        probe = Probe(subject=subject, tokens=tokens, logprobs=exact.tolist(), tolerance=tolerance)
        # The probe decides how many more passes follow, so all ranks must have the same.
        return self._shard_group.broadcast_object(probe)

    def _rounded_otherwise(self, tokens: list[int], images: Images, seed: int) -> Tensor:
        """Score as another correct implementation might, its choice of experts included.

        Nudging the last bit of the embeddings, and of some pixels, makes every later rounding fall
        anew.
        """
        images = tuple(replace(placed, image=_test_picture(nudge=seed)) for placed in images)

        def nudge(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            noise = torch.randn(embeddings.shape, generator=_seeded(seed)).to(embeddings.device)
            nudged = embeddings * (1 + noise * torch.finfo(embeddings.dtype).eps / 2)
            return nudged.to(embeddings.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return self._forward.sequence_logprobs(tokens, images)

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


def _test_picture(nudge: int | None = None) -> Image:
    """Coloured patches, wider than high. `nudge` seeds a flip of the last bit in a few pixels."""
    patches = np.random.default_rng(0).integers(0, 256, (4, 7, 3), np.uint8)
    pixels = patches.repeat(24, 0).repeat(24, 1)
    if nudge is not None:
        pixels ^= np.random.default_rng(nudge).random(pixels.shape) < 0.02
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return Image(hashlib.sha256(file.getvalue()).hexdigest(), file.getvalue())


def _seeded(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
