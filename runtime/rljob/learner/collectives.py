"""The collective operations among ranks. Every rank must make the same calls."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Collectives:
    """Operations on torch's default process group, or on this rank alone."""

    distributed: bool = False

    def all_reduce(self, tensor: Tensor) -> None:
        if self.distributed:
            dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        if self.distributed:
            dist.broadcast(tensor, src=0)

    def all_gather(self, value: T) -> list[T]:
        if not self.distributed:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        values = [value]
        if self.distributed:
            dist.broadcast_object_list(values, src=0)
        return values[0]
