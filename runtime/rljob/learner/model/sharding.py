"""Spreads the frozen weights of the decoder layers over the ranks, with FSDP2.

Everything else is whole on every rank. The adapter is small. Embeddings and head would be gathered
for the length of every pass anyway, and this way they may be tied, and be used outside the model.
"""

import ctypes
import os
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as modules
from transformers import PreTrainedModel

from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason
from rljob.learner.model.loading import CausalLM, decoder_layers, load_model


class Shards:
    """This rank's part of each matrix, between loading and FSDP taking it over.

    Meanwhile the model has zeros in the matrices' place, shared among its layers. So it can be
    adapted, and even run, as if it were whole.
    """

    def __init__(self, device: torch.device) -> None:
        if not dist.is_initialized():
            _join_alone(device)
        self._device = device
        self._parts: dict[nn.Parameter, Tensor] = {}

    def load(self, spec: Spec, commit: str | None) -> CausalLM:
        """Each matrix is cut as transformers assigns it, after any conversion, and the rest of it
        is freed before the next one is read."""
        models: list[CausalLM] = []

        def built(parent: nn.Module, _name: str, _child: nn.Module | None) -> None:
            if isinstance(parent, PreTrainedModel):
                models[:] = [parent]  # The outermost is the last to be given a child.

        @cache
        def in_layers() -> set[nn.Module]:
            return set(decoder_layers(models[0]).modules())

        @cache
        def zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device)

        def assigned(module: nn.Module, _name: str, weight: nn.Parameter) -> None:
            new = not weight.is_meta and weight not in self._parts
            if new and weight.ndim > 1 and module in in_layers():
                self._parts[weight] = _own_rows(weight.data).to(self._device, copy=True)
                weight.data = zeros(weight.shape, weight.dtype)
                _trim_heap()

        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Its threads would read ahead without limit.
        with (
            modules.register_module_module_registration_hook(built),
            modules.register_module_parameter_registration_hook(assigned),
        ):
            # Told of a GPU, transformers would reserve room there for the whole model.
            model = load_model(spec, commit, torch.device("cpu"))
        return model.to(self._device)

    def hand_over(self, model: CausalLM) -> None:
        """From here on, every pass through the model is a collective."""
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), self._device.type)
        ignored = {weight for weight in model.parameters() if weight not in self._parts}
        options: dict[str, Any] = {"mesh": mesh, "ignored_params": ignored}
        layers = decoder_layers(model)
        found = sum(weight not in ignored for layer in layers for weight in layer.parameters())
        if not 0 < found == len(self._parts):
            raise JobError(
                Reason.INVALID_MODEL,
                f"trainer.shardModel cannot shard {type(model).__name__}, whose layers share "
                "weights or replace them after loading. Turn it off.",
            )
        for layer in layers:
            for weight in layer.parameters():
                if weight not in ignored:
                    # FSDP takes these same rows from what it believes is the whole matrix.
                    weight.data = torch.empty_like(weight)
                    _own_rows(weight.data).copy_(self._parts.pop(weight))
            fully_shard(layer, reshard_after_forward=True, **options)
            _trim_heap()
        fully_shard(model.get_decoder(), **options)  # It has no shard, and leads the prefetching.


def whole(weight: Tensor) -> Tensor:
    """If the weight is sharded, this is a collective."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def _own_rows(matrix: Tensor) -> Tensor:
    """As `torch.chunk` cuts them: the last ranks may get fewer, or none."""
    rows = -(-len(matrix) // dist.get_world_size())
    return matrix[dist.get_rank() * rows :][:rows]


def _trim_heap() -> None:
    """Else glibc keeps the freed matrices between the parts, and they add up to a whole copy."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _join_alone(device: torch.device) -> None:
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
