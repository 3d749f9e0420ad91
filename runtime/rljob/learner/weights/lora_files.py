"""Adapters in PEFT's format: a folder with a config and a safetensors file."""

import io
import json
import re
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from rljob.learner.weights.lora import PEFT_PREFIX, LoraWeights
from rljob.learner.weights.peft_config import shape_difference
from rljob.learner.weights.stored import CONFIG, WEIGHTS, StoredAdapter

TEXT_LAYERS = re.compile(rf"^({re.escape(PEFT_PREFIX)}|)model\.layers\.")
WRAPPED_LAYERS = "model.language_model.layers."


def serialise(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


class ServedFile:
    """The served weights as a safetensors file, refreshed in one copy and no new memory.

    A safetensors file ends with its tensors in the order of their names, as the adapter holds them,
    so only that end changes. BytesIO copies its bytes only if the last ones are still in use.
    """

    def __init__(self, adapter: LoraWeights) -> None:
        self._adapter = adapter

    @cached_property
    def _file(self) -> io.BytesIO:
        return io.BytesIO(serialise(self._adapter.split(self._adapter.served.cpu())))

    def read(self) -> bytes:
        weights = self._adapter.served.view(torch.uint8)
        with self._file.getbuffer() as file:
            torch.frombuffer(file, dtype=torch.uint8)[-len(weights) :].copy_(weights)
        return self._file.getvalue()


def adapter_files(adapter: LoraWeights, flat: Tensor) -> dict[str, bytes]:
    config = json.dumps(adapter.config, indent=2) + "\n"
    return {CONFIG: config.encode(), WEIGHTS: serialise(adapter.split(flat.cpu()))}


def load_adapter(adapter: LoraWeights, stored: StoredAdapter) -> None:
    """Give `adapter` the stored weights, or raise a JobError that names what differs."""
    tensors = fitted_tensors(adapter, stored)
    for name, view in adapter.split(adapter.master).items():
        view.copy_(tensors[name])
    adapter.refresh()


def fitted_tensors(adapter: LoraWeights, stored: StoredAdapter) -> dict[str, Tensor]:
    """The stored weights under `adapter`'s names, or a JobError that names what differs."""
    try:
        found = safetensors.torch.load(stored.files[WEIGHTS])
    except (SafetensorError, ValueError) as error:
        raise stored.error(f"cannot be read: {error}") from error
    tensors = {adapter.in_files(name): tensor for name, tensor in found.items()}
    if any(WRAPPED_LAYERS in name for name in adapter.shapes):
        tensors = {in_wrapper(name): tensor for name, tensor in tensors.items()}
    if difference := _difference(adapter, stored.config, tensors):
        raise stored.error(f"{difference}.")
    return tensors


def in_wrapper(name: str) -> str:
    """Respell a name of a text model's for its vision wrapper, such as Qwen3.5's.

    Release 0.1.0 trained that text model alone, as PEFT does after `AutoModelForCausalLM`.
    """
    return TEXT_LAYERS.sub(rf"\1{WRAPPED_LAYERS}", name)


def _difference(adapter: LoraWeights, config: Any, tensors: dict[str, Tensor]) -> str | None:
    if shape := shape_difference(config, adapter.config["r"], adapter.config["lora_alpha"]):
        return shape
    fields = "lora.targetModules and lora.experts"
    if extra := tensors.keys() - adapter.shapes.keys():
        return f"has {min(extra).removeprefix(PEFT_PREFIX)}, which {fields} leave out"
    if missing := adapter.shapes.keys() - tensors.keys():
        return f"lacks {min(missing).removeprefix(PEFT_PREFIX)}, which {fields} ask for"
    for name, shape in adapter.shapes.items():
        short = name.removeprefix(PEFT_PREFIX)
        if tensors[name].shape != shape:
            return f"is for another model: {short} is {[*tensors[name].shape]}, not {[*shape]}"
        if not torch.isfinite(tensors[name]).all():
            return f"has values in {short} that are not finite"
    return None
