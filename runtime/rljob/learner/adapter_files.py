"""Adapters in PEFT's format: a folder with a config and a safetensors file."""

import json
from pathlib import Path
from typing import Any

import fsspec
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError
from torch import Tensor

from rljob.api.errors import JobError
from rljob.learner.adapter import PEFT_PREFIX, Adapter

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
VARIANTS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")
"""Options of PEFT under which the same tensors mean something else."""
UNREADABLE = (
    EntryNotFoundError,
    FileNotFoundError,
    ImportError,
    NotADirectoryError,
    PermissionError,
    RepositoryNotFoundError,
    SafetensorError,
    ValueError,
)


def serialise(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def write_adapter(folder: Path, adapter: Adapter, flat: Tensor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(adapter.config, indent=2) + "\n")
    (folder / WEIGHTS).write_bytes(serialise(adapter.split(flat.cpu())))


def load_adapter(adapter: Adapter, location: str, *, reason: str, subject: str) -> None:
    """Give `adapter` the weights at `location`, or raise a JobError that names what differs."""
    try:
        config = json.loads(_read(location, CONFIG))
        tensors = safetensors.torch.load(_read(location, WEIGHTS))
    except UNREADABLE as error:
        raise JobError(
            reason, f"{subject}: cannot read an adapter at {location}: {error}"
        ) from error
    if difference := _config_difference(adapter, config) or _tensor_difference(adapter, tensors):
        raise JobError(reason, f"{subject}: the adapter at {location} {difference}.")
    for name, view in adapter.split(adapter.master).items():
        view.copy_(tensors[name])
    adapter.refresh()


def _read(location: str, name: str) -> bytes:
    if "://" in location:
        with fsspec.open(f"{location.rstrip('/')}/{name}", "rb") as file:
            return bytes(file.read())
    if location.startswith("/"):
        return Path(location, name).read_bytes()
    return Path(hf_hub_download(location, name)).read_bytes()


def _config_difference(adapter: Adapter, config: Any) -> str | None:
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        return "is not a LoRA adapter"
    for key, field in (("r", "rank"), ("lora_alpha", "alpha")):
        if config.get(key) != adapter.config[key]:
            return f"has {field} {config.get(key)}, but lora.{field} is {adapter.config[key]}"
    if variant := next((key for key in VARIANTS if config.get(key)), None):
        return f"uses {variant}, which is not supported"
    return None


def _tensor_difference(adapter: Adapter, tensors: dict[str, Tensor]) -> str | None:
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
