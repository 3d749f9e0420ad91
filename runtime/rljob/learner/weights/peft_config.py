"""Whether a PEFT config describes the plain LoRA that a job trains. Free of torch and PEFT."""

from typing import Any

from rljob.api.training import Lora

HARMLESS = frozenset(
    # They describe the adapter.
    {"auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision"}
    | {"task_type", "r", "lora_alpha", "fan_in_fan_out", "inference_mode", "runtime_config"}
    # They choose which tensors it has, and those are compared one by one.
    | {"target_modules", "target_parameters", "exclude_modules", "layers_to_transform"}
    | {"layers_pattern", "bias", "modules_to_save", "ensure_weight_tying"}
    # They matter only in training, or only with another option.
    | {"lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "loftq_config"}
    | {"eva_config", "corda_config", "astra_config", "lora_ga_config"}
)
"""The options under which an adapter still adds B·A·alpha/r to the base model. Any other must be
off, even one that a later PEFT brings."""
PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base weights alone. PiSSA and its kin move a
part of them into the adapter, so that it belongs on what is left."""


def shape_difference(config: Any, rank: int, alpha: int) -> str | None:
    """How the adapter's kind, rank or alpha differs from the job's."""
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        return "is not a LoRA adapter"
    for key, field, wanted in ("r", "rank", rank), ("lora_alpha", "alpha", alpha):
        if config.get(key) != wanted:
            return f"has {field} {config.get(key)}, but lora.{field} is {wanted}"
    return None


def difference(config: Any, lora: Lora) -> str | None:
    """Why the job would not start as the model that PEFT makes of this adapter."""
    if shape := shape_difference(config, lora.rank, lora.alpha):
        return shape
    options = {key: value for key, value in config.items() if key not in HARMLESS}
    start = options.pop("init_lora_weights", None) or False
    if str(start).lower() not in PLAIN_STARTS:
        return (
            f"has init_lora_weights: {start}, so it belongs on changed base weights. Merge it with "
            "PEFT and name the result in model.name, or save it as a plain LoRA with "
            "path_initial_model_for_weight_conversion. If model.name has the changed weights "
            "already, set init_lora_weights to true"
        )
    if option := next((key for key, value in options.items() if value), None):
        return (
            f"uses {option}, which is not supported. "
            "Merge it with PEFT, and name the result in model.name"
        )
    return None
