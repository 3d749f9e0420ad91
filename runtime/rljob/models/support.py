"""Whether a model can do what a spec asks, and what vLLM must be told of it. Free of torch."""

import json
import re
from dataclasses import replace
from typing import Any

from rljob.api.engine import check_split
from rljob.api.flags import Flags
from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason
from rljob.models import quantization
from rljob.models.families import (
    FAMILIES,
    WITHOUT_LORA,
    Config,
    Mixture,
    Vision,
    family_of,
    is_moe,
    text_config,
    vision_of,
)

TEXT_ONLY = Flags("--language-model-only")
NO_IMAGES = re.compile(r"""--limit.mm.*\bimage\W+(count\W+)?0\b""")


def invalid(problem: str) -> JobError:
    return JobError(Reason.INVALID_MODEL, problem)


def check(spec: Spec, config: Config) -> None:
    """Raise a JobError if the spec asks for something that this model cannot do."""
    lora = not spec.training.full_weights
    if lora and (kind := config.get("model_type")) in WITHOUT_LORA:
        raise invalid(f"model.name: vLLM cannot serve LoRA adapters for the family {kind}.")
    if spec.standalone and not (lora or spec.checkpoint.resume_from):
        raise invalid(
            "training.weights: with no checkpoint.resumeFrom, evaluation.standalone serves the "
            "base model under an empty adapter. Use LoRA."
        )
    check_split(spec, config)
    if spec.router_replay.enabled:
        require_mixture("routerReplay.enabled", config)
    if lora and spec.lora.experts:
        require_mixture("lora.experts", config)
    if not lora and (family := family_of(config)) and not family.reloads:
        raise invalid(
            f"training.weights: vLLM cannot swap all the weights of {family.title}. Use LoRA."
        )
    if not lora and is_moe(config) and not (spec.inference.gpus or spec.sync.verify):
        raise invalid(
            "training.weights: on a CPU, stock vLLM 0.35 scrambles a mixture's experts when it "
            "swaps full weights, which only sync.verify would notice. Give inference.gpus a GPU."
        )
    quantization.check(spec, config)


def idle_lora_fields(spec: Spec) -> str | None:
    """A warning of the `lora` fields that a job with full weights sets, if there are any."""
    given = spec.lora.model_dump(exclude_defaults=True)
    if not (spec.training.full_weights and given):
        return None
    names = ", ".join(f"lora.{name}" for name in given)
    return f"with training.weights: Full there is no adapter, so these do nothing: {names}"


def require_mixture(field: str, config: Config) -> Mixture:
    if (family := family_of(config)) and family.mixture:
        return family.mixture
    kind = config.get("model_type")
    if is_moe(config):
        known = ", ".join(name for name, one in FAMILIES.items() if one.mixture)
        problem = f"{field} does not support the model family {kind}"
        raise invalid(f"{problem}. Turn it off, or use one of: {known}.")
    problem = f"{field} needs a mixture-of-experts model, and this {kind} model is dense"
    raise invalid(f"{problem}. Turn it off.")


def why_blind(spec: Spec, config: Config) -> str | None:
    """Why this job's model cannot be shown pictures, if it cannot."""
    if not vision_of(config):
        known = ", ".join(name for name, family in FAMILIES.items() if family.vision)
        kind = config.get("model_type")
        return f"the model's family is {kind}, and only these are shown pictures: {known}"
    if TEXT_ONLY.found_in(spec.inference.args) or NO_IMAGES.search(" ".join(spec.inference.args)):
        return "inference.args turn vLLM's pictures off"
    return None


def served_vision(spec: Spec, config: Config) -> Vision | None:
    """How this job's replicas show the model pictures, if they do. The trainer must do the same."""
    if why_blind(spec, config) or not (vision := vision_of(config)):
        return None
    # vLLM's attention for CPUs is always causal.
    return vision if spec.inference.gpus else replace(vision, bidirectional=())


def engine_options(spec: Spec, config: Config) -> dict[str, Any]:
    """The flags of vLLM that follow from the model, which the operator does not read.

    They go to its config file, so `inference.args` win over them.
    """
    family, options = family_of(config), quantization.engine_options(spec, config)
    if family and family.vision:
        options["limit-mm-per-prompt"] = '{"video": 0, "audio": 0}'
        if not spec.inference.gpus:
            options["skip-mm-profiling"] = True  # it only sizes a GPU's cache, and takes minutes
    if family and family.recurrent and not (spec.inference.gpus or spec.router_replay.enabled):
        options["no-enable-prefix-caching"] = True  # it needs chunked prefill, which is off then
    if scaling := _query_scaling(text_config(config)):
        overrides = {"llama_4_scaling": scaling}
        nested = "text_config" in config
        options["hf-overrides"] = json.dumps({"text_config": overrides} if nested else overrides)
    return options


def _query_scaling(text: Config) -> Config | None:
    """Ministral 3's scaling of late queries. vLLM looks for it only under Mistral's own name."""
    rope = text.get("rope_parameters") or {}
    if not (beta := rope.get("llama_4_scaling_beta")):
        return None
    length = "original_max_position_embeddings"
    return {"beta": beta, length: rope.get(length)}
