"""What ranks exchange, besides the shards of a model. Every rank must make the same calls."""

from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Collectives:
    """A learner that is on its own has none."""

    def all_reduce(self, tensor: Tensor) -> None:
        """In place."""

    def broadcast(self, tensor: Tensor) -> None:
        """In place."""

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast_object(self, value: T) -> T:
        return value


class TorchCollectives(Collectives):
    """All ranks of torch.distributed's default group."""

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, src=0)
        return cast(T, values[0])
