"""Logprobs that only a replica with the right weights can reproduce."""

import hashlib
import io
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from rljob.api.wire import Probe
from rljob.core.inputs import Image, PlacedImage, data_url
from rljob.learner.collectives import Collectives
from rljob.learner.copies import Copy, score_copies
from rljob.learner.model.forward import DENSE_MASK_TOKENS, Forward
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


class Candidate(NamedTuple):
    """A random adapter on one kind of module."""

    margin: float
    """By how many tolerances it moves the logprobs."""
    strength: float
    probe: Probe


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
        # Nudged copies score as another correct implementation might, its experts included.
        self._nudges = (None,) if self._model.dtype == torch.float32 else (None, 0, 1)
        self._side_by_side = True
        """Whether the model keeps the adapters of several kinds apart in one pass."""

    def verification(self) -> tuple[Probe, list[Export]]:
        """A probe of the base weights, and an adapter with its probe for each kind of target."""
        with self._adapter.zeroed():
            base = self._score("base weights", self._tokens)
            return base, [self._export(candidate) for candidate in self._search(base)]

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
        placed, rows = PlacedImage(image, int(places[0]), int(places[-1]) + 1), []
        with self._adapter.zeroed():
            for nudge in self._nudges:
                images = (replace(placed, image=_test_picture(nudge)),)
                rows.append(score_copies(self._forward, head + tail, [Copy(nudge=nudge)], images))
        (probe,) = self._probes(["a picture"], head + tail, torch.cat(rows)[:, -len(tail) :])
        unexpanded = [processor.mark_id, *tail]
        return probe.model_copy(update={"image": data_url(image.data), "unexpanded": unexpanded})

    def _score(self, subject: str, tokens: list[int]) -> Probe:
        """A probe of the model as it is, through the same code as training."""
        copies = [Copy(nudge=nudge) for nudge in self._nudges]
        passes = [[copy] for copy in copies] if self._forward.mode == "alone" else [copies]
        rows = torch.cat([score_copies(self._forward, tokens, each) for each in passes])
        return self._probes([subject], tokens, rows)[0]

    def _probes(self, subjects: list[str], tokens: list[int], rows: Tensor) -> list[Probe]:
        """A probe for each subject, from its exact row of logprobs and its nudged ones."""
        probes = []
        for subject, (exact, *nudged) in zip(subjects, rows.split(len(self._nudges)), strict=True):
            tolerance = FLOAT32_TOLERANCE
            if nudged:
                noise = float((torch.stack(nudged) - exact).abs().quantile(NOISE_QUANTILE))
                tolerance = max(BFLOAT16_FLOOR, NOISE_MARGIN * noise)
            probes.append(
                Probe(subject=subject, tokens=tokens, logprobs=exact.tolist(), tolerance=tolerance)
            )
        # The probes decide how many more passes follow, so all ranks must have the same.
        return self._shard_group.broadcast_object(probes)

    def _search(self, base: Probe) -> list[Candidate]:
        """For each kind, the weakest random adapter that stands out, or else the clearest."""
        best: dict[str, Candidate] = {}
        for strength in STRENGTHS:
            faint = [k for k in self._kinds if k not in best or not best[k].margin >= EFFECT_MARGIN]
            for kinds in self._passes(faint):
                for probe in self._try(base, kinds, strength):
                    candidate = Candidate(_gap(probe, base) / probe.tolerance, strength, probe)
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
            if _gap(control, base) <= base.tolerance:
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
            generator = _seeded(0, self._model.device)
            for path in self._kinds[kind]:
                deviation = (strength * self._spreads[path] * rank**0.5 / alpha) ** 0.5
                for factor in "AB":
                    view = views[f"{self._prefix(path)}lora_{factor}.weight"]
                    view.normal_(std=deviation, generator=generator)

    def _prefix(self, path: str) -> str:
        return self._adapter.in_files(f"{PEFT_PREFIX}{path}.")


def _gap(first: Probe, second: Probe) -> float:
    return float((torch.tensor(first.logprobs) - torch.tensor(second.logprobs)).abs().median())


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
