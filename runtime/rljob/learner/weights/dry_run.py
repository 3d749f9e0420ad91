"""Tries a job's LoRA settings on its model's shape, with no weights and no GPU."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from rljob.api.spec import Spec
from rljob.learner.model.loading import CausalLM
from rljob.learner.weights.lora import LoraWeights
from rljob.learner.weights.lora_files import load_adapter
from rljob.learner.weights.lora_targets import add_lora
from rljob.learner.weights.stored import StoredAdapter
from rljob.models.families import invalid


def try_lora(spec: Spec, commit: str | None, stored: StoredAdapter | None) -> None:
    """Raise the JobError that the learner would, for the modules to adapt or for `stored`."""
    model = _empty_model(spec, commit)
    config = add_lora(model, spec.lora, commit)
    if stored:
        load_adapter(LoraWeights(model, config, spec.training.seed), stored)


def _empty_model(spec: Spec, commit: str | None) -> CausalLM:
    name = spec.model.name
    try:
        kind = PreTrainedConfig.get_config_dict(name, revision=commit)[0].get("model_type", "")
        trusted = spec.model.trust_remote_code and kind not in CONFIG_MAPPING  # as `load_model`
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trusted)
        with torch.device("meta"):
            model: CausalLM = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
    except (OSError, ValueError, ImportError) as error:
        raise invalid(f"Cannot load the model {name}: {error}") from error
    return model.requires_grad_(False)
