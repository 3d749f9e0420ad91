"""Tries what a job trains on its model's shape, with no weights and no GPU."""

import torch
from transformers import CONFIG_MAPPING

from rljob.api.spec import Spec
from rljob.learner.model.loading import CausalLM, auto_class, empty_model
from rljob.learner.weights.export import Export
from rljob.learner.weights.full import trained_parameters
from rljob.learner.weights.lora import LoraWeights
from rljob.learner.weights.lora_files import fitted_tensors, load_adapter, serialise
from rljob.learner.weights.lora_targets import add_lora
from rljob.learner.weights.stored import StoredAdapter
from rljob.models import hub
from rljob.models.families import Config
from rljob.models.support import invalid


def try_model(spec: Spec, commit: str | None, stored: StoredAdapter | None) -> CausalLM:
    """The model on the meta device, in which only what is trained requires a gradient.

    Raise the JobError that the learner would, for the family, the modules to adapt or `stored`.
    """
    model = _model_shape(spec, commit)
    if spec.training.full_weights:
        model.requires_grad_(False)
        for parameter in trained_parameters(model).values():
            parameter.requires_grad_()
        return model
    config = add_lora(model, spec.lora, commit)
    if stored:
        load_adapter(LoraWeights(model, config, spec.training.seed), stored)
    return model


def served_adapter(spec: Spec, commit: str | None, stored: StoredAdapter | None) -> Export:
    """What a learner that starts from `stored` exports. Without one, it changes nothing."""
    model = _model_shape(spec, commit)
    adapter = LoraWeights(model, add_lora(model, spec.lora, commit), spec.training.seed)
    zeros = {name: torch.zeros(()).expand(shape) for name, shape in adapter.shapes.items()}
    tensors = fitted_tensors(adapter, stored) if stored else zeros
    served = {name: one.float().to(model.dtype).contiguous() for name, one in tensors.items()}
    return Export(adapter.config, serialise(served))


def _model_shape(spec: Spec, commit: str | None) -> CausalLM:
    _require_class(spec, hub.read_config(spec.model, commit))
    try:
        return empty_model(spec.model, commit)
    except (OSError, ValueError, ImportError) as error:
        raise invalid(f"Cannot load the model {spec.model.name}: {error}") from error


def _require_class(spec: Spec, config: Config) -> None:
    kind, loader = config.get("model_type", ""), auto_class(config)
    if kind in CONFIG_MAPPING:
        loads = CONFIG_MAPPING[kind] in loader._model_mapping
    else:
        loads = loader.__name__ in config.get("auto_map", {})
        if loads and not spec.model.trust_remote_code:
            problem = f"model.name: the family {kind} runs only with the model's own code"
            raise invalid(f"{problem}. If you trust that, set model.trustRemoteCode.")
    if not loads:
        raise invalid(
            f"model.name: transformers cannot load the family {kind} as a causal language model. "
            "Use a model of another family."
        )
