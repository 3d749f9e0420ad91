"""Attention masks under which each token of a pack sees only its own sequence's past."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from rljob.models.families import FULL, SLIDING, Family

BLOCK = 128


@dataclass(frozen=True)
class Visibility:
    """Which tokens of a pack see which."""

    ends: Tensor
    positions: Tensor
    window: int | None = None
    reach: Tensor | None = None
    """The last token that each may see, if a picture's tokens see each other. Else it is itself."""

    def function(self) -> Callable[..., Tensor]:
        ends, positions, window, reach = self.ends, self.positions, self.window, self.reach

        def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
            seen = (key <= (query if reach is None else reach[query])) & (query < ends[key])
            if window is None:
                return seen
            return seen & (positions[query] - positions[key] < window)

        return visible


def for_layers(
    family: Family, config: Any, visibility: Visibility, make: Callable[[Visibility], Any]
) -> Any:
    """The decoder's `attention_mask` argument: a mask for each type of layer, or one for all."""

    def mask(kind: str) -> Any:
        both_ways = family.vision and kind in family.vision.bidirectional
        window = config.sliding_window if kind == SLIDING else None
        return make(
            replace(visibility, window=window, reach=visibility.reach if both_ways else None)
        )

    if family.one_window:
        return mask(SLIDING)
    if family.recurrent:
        return {FULL: mask(FULL), "linear_attention": None}
    if SLIDING in (getattr(config, "layer_types", None) or ()):
        return {FULL: mask(FULL), SLIDING: mask(SLIDING)}
    return mask(FULL)


def dense_mask(dtype: torch.dtype, visibility: Visibility) -> Tensor:
    """The mask to add to the attention scores: [1, 1, tokens, tokens]."""
    index = torch.arange(len(visibility.ends), device=visibility.ends.device)
    visible = visibility.function()(0, 0, index[:, None], index[None, :])
    mask = torch.zeros(visible.shape, dtype=dtype, device=index.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]


def block_mask(visibility: Visibility) -> BlockMask:
    """FlexAttention's mask, worked out block by block and never for all pairs of tokens."""
    first_end, last_end = visibility.ends.view(-1, BLOCK).aminmax(dim=1)
    key = torch.arange(len(first_end), device=first_end.device)
    query, reach = key[:, None], visibility.reach
    if reach is None:
        reach = torch.arange(len(visibility.ends), device=key.device)
    nearest, furthest = reach.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
    some = (key * BLOCK <= furthest) & (query * BLOCK < last_end)
    every = ((key + 1) * BLOCK - 1 <= nearest) & ((query + 1) * BLOCK <= first_end)
    if (window := visibility.window) is not None:
        lowest, highest = visibility.positions.view(-1, BLOCK).aminmax(dim=1)
        some &= lowest[:, None] - highest < window
        every &= highest[:, None] - lowest < window
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=visibility.function()
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are set, and the columns with those first."""
    flags = blocks[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
