"""Logprobs that only a replica with the right weights can reproduce."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from rljob.api.wire import Probe
from rljob.learner.adapter import PEFT_PREFIX, Adapter
from rljob.learner.adapter_files import serialise
from rljob.learner.results import Export
from rljob.learner.scorer import Scorer

LENGTH = 64
LONGEST_CHECK = 256
COMMON_TOKENS = 10_000
"""Probes draw from the start of the vocabulary, where tokens are well trained."""
FLOAT32_TOLERANCE = 1e-3
BFLOAT16_FLOOR = 0.02
NOISE_MARGIN = 4
"""A tolerance is this many times the rounding noise that we measure."""
EFFECT_MARGIN = 6
"""A probe adapter should move the logprobs by this many tolerances, so half its scale shows too."""
STRENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
"""The size of a probe adapter's change to a weight matrix, relative to the matrix."""


def score(scorer: Scorer, subject: str, tokens: list[int]) -> Probe:
    """A probe of the model as it is now."""
    tokens = tokens[-LONGEST_CHECK:]
    logprobs = scorer.sequence(tokens)
    tolerance = FLOAT32_TOLERANCE
    if scorer.model.dtype != torch.float32:
        noise = max(_gap(logprobs, _rounded_otherwise(scorer, tokens, seed)) for seed in (0, 1))
        tolerance = max(BFLOAT16_FLOOR, NOISE_MARGIN * noise)
    return Probe(subject=subject, tokens=tokens, logprobs=logprobs.tolist(), tolerance=tolerance)


def _rounded_otherwise(scorer: Scorer, tokens: list[int], seed: int) -> Tensor:
    """Nudge the embeddings' last bit, so that every later rounding falls anew.

    That is how far another correct implementation lands from ours, changed experts included.
    """

    def nudge(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(seed))
        factor = 1 + noise.to(embeddings.device) * torch.finfo(embeddings.dtype).eps / 2
        return (embeddings * factor).to(embeddings.dtype)

    with scorer.model.get_input_embeddings().register_forward_hook(nudge):
        return scorer.sequence(tokens)


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().median())


def verification(scorer: Scorer, adapter: Adapter) -> tuple[Probe, list[Export]]:
    """A probe of the base weights, and an adapter with its probe for each kind of target."""
    vocabulary = min(scorer.model.get_input_embeddings().num_embeddings, COMMON_TOKENS)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary // 8, vocabulary * 7 // 8, [LENGTH], generator=generator)
    with adapter.zeroed():
        base = score(scorer, "base weights", tokens.tolist())
        kinds = _kinds(scorer, adapter)
        return base, [_probe_adapter(scorer, adapter, base, *kind) for kind in kinds.items()]


def _kinds(scorer: Scorer, adapter: Adapter) -> dict[str, list[str]]:
    """The adapted modules, by their path within a layer."""
    kinds = defaultdict(list)
    for name in adapter.shapes:
        if name.endswith(".lora_A.weight"):
            path = name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")
            kind = re.split(r"\.\d+\.", path, maxsplit=1)[1].removesuffix(".base_layer")
            weight = getattr(scorer.model.get_submodule(path), "parameter_name", None)
            kinds[f"{kind}.{weight}" if weight else kind].append(path)
    return kinds


def _probe_adapter(
    scorer: Scorer, adapter: Adapter, base: Probe, kind: str, paths: list[str]
) -> Export:
    """The weakest random adapter on these modules that stands out, or else the clearest."""
    unit = _unit_adapter(scorer, adapter, paths)
    served = adapter.split(adapter.served)

    def apply(strength: float) -> None:
        for name, tensor in unit.items():
            served[name].copy_(tensor * strength**0.5)

    trials = []
    for strength in STRENGTHS:
        apply(strength)
        probe = score(scorer, kind, base.tokens)
        margin = _gap(torch.tensor(probe.logprobs), torch.tensor(base.logprobs)) / probe.tolerance
        trials.append((margin, strength, probe))
        if margin >= EFFECT_MARGIN:
            break
    _, strength, probe = max(trials, key=lambda trial: trial[0])
    apply(strength)

    # vLLM takes an expert adapter only with both of its weights, so there the other stays zero.
    modules = tuple(f"{PEFT_PREFIX}{path.removesuffix('.base_layer')}." for path in paths)
    weights = serialise(
        {name: view.cpu() for name, view in served.items() if name.startswith(modules)}
    )
    adapter.served.zero_()
    config = adapter.config
    if kind not in (config["target_parameters"] or ()):
        config = config | {"target_modules": paths, "target_parameters": None}
    else:
        config = config | {"target_modules": []}
    return Export(config, weights, probe)


def _unit_adapter(scorer: Scorer, adapter: Adapter, paths: list[str]) -> dict[str, Tensor]:
    """Random factors whose scaled product is as large as the weights that it is added to."""
    rank, alpha = adapter.config["r"], adapter.config["lora_alpha"]
    device = adapter.served.device
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for path in paths:
        module = scorer.model.get_submodule(path)
        weight = getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))
        deviation = (float(weight.std()) * rank**0.5 / alpha) ** 0.5
        for factor in "AB":
            name = f"{PEFT_PREFIX}{path}.lora_{factor}.weight"
            noise = torch.randn(adapter.shapes[name], generator=generator, device=device)
            tensors[name] = noise * deviation
    return tensors
