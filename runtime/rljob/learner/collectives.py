"""The collective operations among ranks. Every rank must make the same calls."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

T = TypeVar("T")


@dataclass(frozen=True)
class Collectives:
    """Operations on torch's default process group, or on this rank alone."""

    distributed: bool = False
    group: Any = None
    """Another group of the same ranks."""

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.distributed else 0

    @property
    def size(self) -> int:
        return dist.get_world_size() if self.distributed else 1

    def on_host(self) -> "Collectives":
        """The same ranks for tensors in the host's memory, which another thread may use."""
        return Collectives(True, dist.new_group(backend="gloo")) if self.distributed else self

    def all_reduce(self, tensor: Tensor) -> None:
        if self.distributed:
            dist.all_reduce(tensor, group=self.group)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.distributed:
            dist.broadcast(tensor, source, self.group)

    def concatenate(self, part: Tensor, span: int, on: int | None = None) -> Tensor:
        """Join the ranks' flat tensors, each padded to `span`: on all, or only `on` one rank."""
        if not self.distributed:
            return part
        joined, part = part.new_empty(self.size, span), pad(part, (0, span - len(part)))
        if on is None:
            dist.all_gather(list(joined), part, self.group)
        else:
            dist.gather(part, list(joined) if self.rank == on else None, on, self.group)
        return joined.flatten()

    def all_gather(self, value: T) -> list[T]:
        if not self.distributed:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        values = [value]
        if self.distributed:
            dist.broadcast_object_list(values, source, self.group)
        return values[0]
