"""Loads the frozen base model."""

from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.peft_utils import find_adapter_config_file

from rljob.api.training import Model
from rljob.core.errors import JobError, Reason
from rljob.models.adapters import holds_adapter
from rljob.models.families import invalid

CausalLM = Any
"""A transformers causal language model. Its attributes differ from family to family."""


def choose_device(gpus: int, memory_fraction: float | None) -> torch.device:
    if not gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise JobError(
            Reason.NO_GPU,
            f"trainer.gpus is {gpus}, but torch {torch.__version__} finds no GPU. "
            "Check the driver and the image, or set trainer.gpus to 0 to train on the CPU.",
        )
    if memory_fraction:
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    return torch.device("cuda", torch.cuda.current_device())


def load_model(settings: Model, commit: str | None, device: torch.device) -> CausalLM:
    """Load the model, frozen and in evaluation mode: with dropout, the sampler would disagree."""
    name = settings.name
    try:
        if find_adapter_config_file(name, revision=commit):
            raise holds_adapter(name)
        config, _ = PreTrainedConfig.get_config_dict(name, revision=commit)
        built_in = config.get("model_type", "") in CONFIG_MAPPING
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            revision=commit,
            dtype=getattr(torch, settings.dtype),
            device_map=device,
            # Packing and replay are written for transformers' own classes, so those come first.
            trust_remote_code=settings.trust_remote_code and not built_in,
            # PyTorch's fused attention cannot cap scores, and transformers drops the cap silently.
            attn_implementation="eager" if config.get("attn_logit_softcapping") else None,
            output_loading_info=True,
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if isinstance(error, OSError) and commit and "does not appear to have" not in str(error):
            raise  # A download that broke off may work next time.
        raise invalid(f"Cannot load the model {name}: {error}") from error
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise invalid(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def decoder_layers(model: CausalLM) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise invalid(f"Cannot find the decoder layers of {type(model).__name__}.")


def checkpoint_layers(model: CausalLM) -> None:
    """Recompute each layer's activations in the backward pass."""
    if not model.supports_gradient_checkpointing:
        raise invalid(f"{type(model).__name__} does not support training.gradientCheckpointing.")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in decoder_layers(model):
        layer.training = True  # What transformers looks at. The layer's parts stay in evaluation.
