"""The LoRA weights, kept in one flat tensor so that each operation on them is a single one."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor

from rljob.learner.model.loading import CausalLM
from rljob.models.families import family_of

PEFT_PREFIX = "base_model.model."


class LoraWeights:
    """The `Trainable` of LoRA: the adapter weights of `model`, which become views of `served`.

    `master` holds the float32 weights that the optimiser moves. The model computes with `served`,
    their copy in its own dtype: the very numbers that the replicas get.
    """

    partial = False

    def __init__(self, model: CausalLM, config: LoraConfig, seed: int) -> None:
        self.config: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=sorted))
        family = family_of(model.config.to_dict())
        self._mixture = family and family.mixture
        named = sorted(
            (self.in_files(PEFT_PREFIX + name.replace(".default.", ".")), parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        )
        self.shapes = {name: parameter.shape for name, parameter in named}
        """Each tensor's shape, by its name in files."""
        self.parameters = [parameter for _, parameter in named]
        self.master = self._initial_values(seed).to(model.device)
        self.served = self.master.to(model.dtype, copy=True)
        for parameter, view in zip(self.parameters, self.split(self.served).values(), strict=True):
            parameter.data = view

    def in_files(self, name: str) -> str:
        """Respell a name of PEFT's for vLLM, which ignores tensors that it cannot place."""
        if self._mixture and self._mixture.served_as:
            return name.replace(f".{self._mixture.experts}.", f".{self._mixture.served_as}.")
        return name

    def _initial_values(self, seed: int) -> Tensor:
        """Draw the weights as PEFT does, but the same on every device and rank."""
        generator = torch.Generator().manual_seed(seed)
        flat = torch.zeros(sum(shape.numel() for shape in self.shapes.values()))
        for name, view in self.split(flat).items():
            if ".lora_A." in name:
                bound = view.shape[1] ** -0.5
                view.uniform_(-bound, bound, generator=generator)
        return flat

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Named views of any tensor that is laid out like the weights."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {
            name: part.view(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def refresh(self) -> None:
        self.served.copy_(self.master)

    def gradient(self, loss: Tensor) -> list[Tensor]:
        parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [torch.cat([part.flatten() for part in parts])]

    @contextlib.contextmanager
    def reference(self) -> Iterator[None]:
        """Make the model the base model in this block, in which `served` may be written."""
        self.served.zero_()
        try:
            yield
        finally:
            self.refresh()
