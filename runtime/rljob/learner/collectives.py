"""What ranks exchange, besides the shards of a model. Every rank must make the same calls."""

from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Peers:
    """A learner that is on its own has none."""

    def add_up(self, tensor: Tensor) -> None:
        """In place."""

    def copy_first(self, tensor: Tensor) -> None:
        """In place."""

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_first(self, value: T) -> T:
        return value


class World(Peers):
    """All ranks of torch.distributed's default group."""

    def add_up(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def copy_first(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        values: list[Any] = [value]
        dist.broadcast_object_list(values, src=0)
        return cast(T, values[0])
