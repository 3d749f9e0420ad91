"""Which modules LoRA adapts."""

import copy

import peft
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from rljob.api.training import Lora
from rljob.core.errors import JobError, Reason
from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.models.families import vision_of
from rljob.models.support import require_mixture

ALL_LINEAR = "all-linear"
ROUTING = frozenset({"gate", "router", "shared_expert_gate", "experts"})
"""Modules at or below which nothing is a linear target."""
NOT_SERVED = "kv_b_proj"
"""Not in all-linear: vLLM folds it into attention, where some releases ignore an adapter."""
EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


def add_lora(model: CausalLM, lora: Lora, commit: str | None) -> LoraConfig:
    """Adapt `model` in place, in its own dtype."""
    linear = _linear_modules(model)
    chosen = {path for target in lora.target_modules for path in _matches(target, linear)}
    # Paths within a layer, like mlp.up_proj: to PEFT a bare up_proj means the experts too.
    kinds = {linear[path] for path in chosen}
    reached = {path for path, _ in model.named_modules() if any(_ends(path, k) for k in kinds)}
    # By the task's type, PEFT would load no vision wrapper, or its text model under other names.
    wrapper = type(model).__name__ if vision_of(model.config.to_dict()) else None
    parameters = None
    if lora.experts:
        experts = require_mixture("lora.experts", model.config.to_dict()).experts
        parameters = [f"{experts}.{weight}" for weight in EXPERT_WEIGHTS]
    config = LoraConfig(
        task_type=None if wrapper else "CAUSAL_LM",
        auto_mapping={"base_model_class": wrapper, "parent_library": "transformers"}
        if wrapper
        else None,
        base_model_name_or_path=model.name_or_path,
        revision=commit,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=sorted(kinds if reached == chosen else chosen),
        target_parameters=parameters,
        fan_in_fan_out=isinstance(model.get_submodule(min(chosen)), Conv1D),
    )
    peft.get_peft_model(model, copy.deepcopy(config), autocast_adapter_dtype=False).eval()
    # PEFT 0.21 takes the dense MLPs of an MoE model for its experts, whatever we call them.
    if missed := [path for path in chosen if not hasattr(model.get_submodule(path), "lora_A")]:
        raise JobError(
            Reason.INVALID_LORA,
            f"PEFT {peft.__version__} did not adapt {min(missed)}. "
            "Use PEFT 0.22 or newer, or leave such modules out of lora.targetModules.",
        )
    return config


def _linear_modules(model: CausalLM) -> dict[str, str]:
    """The path of each module that may be adapted, and that path within its layer."""
    layers = decoder_layers(model)
    prefix = next(path for path, module in model.named_modules() if module is layers)
    return {
        f"{prefix}.{index}.{kind}": kind
        for index, layer in enumerate(layers)
        for kind, module in layer.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and ROUTING.isdisjoint(kind.split("."))
    }


def _matches(target: str, linear: dict[str, str]) -> list[str]:
    if target == ALL_LINEAR:
        paths = [path for path in linear if not _ends(path, NOT_SERVED)]
    else:
        paths = [path for path in linear if _ends(path, target)]
    if not paths:
        names = sorted({kind.rpartition(".")[2] for kind in linear.values()})
        raise JobError(
            Reason.INVALID_LORA,
            f"lora.targetModules: {target} matches no module that can be adapted. This model has "
            f"{', '.join(names)}. Routers, embeddings and the head are never adapted, and experts "
            "only through lora.experts.",
        )
    return paths


def _ends(path: str, suffix: str) -> bool:
    return f".{path}".endswith(f".{suffix}")
