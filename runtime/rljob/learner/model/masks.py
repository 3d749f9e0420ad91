"""Attention masks under which each token of a pack sees only its own sequence's past."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from rljob.models.families import ONE_WINDOW

BLOCK = 128


def for_layers(config: Any, make: Callable[[int | None], Any]) -> Any:
    """The `attention_mask` argument of this model, given a mask for each sliding window."""
    if config.model_type in ONE_WINDOW:
        return make(config.sliding_window)
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return {"full_attention": make(None), "sliding_attention": make(config.sliding_window)}
    return make(None)


def _visibility(ends: Tensor, positions: Tensor, window: int | None) -> Callable[..., Tensor]:
    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (key <= query) & (query < ends[key])
        if window is None:
            return ancestor
        return ancestor & (positions[query] - positions[key] < window)

    return visible


def dense_mask(ends: Tensor, positions: Tensor, dtype: torch.dtype, window: int | None) -> Tensor:
    """The mask to add to the attention scores: [1, 1, tokens, tokens]."""
    index = torch.arange(len(ends), device=ends.device)
    visible = _visibility(ends, positions, window)(0, 0, index[:, None], index[None, :])
    mask = torch.zeros(visible.shape, dtype=dtype, device=ends.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]


def block_mask(ends: Tensor, positions: Tensor, window: int | None) -> BlockMask:
    """FlexAttention's mask, worked out block by block and never for all pairs of tokens."""
    first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
    key = torch.arange(len(first_end), device=ends.device)
    query = key[:, None]
    some = (key <= query) & (query * BLOCK < last_end)
    every = (key < query) & ((query + 1) * BLOCK <= first_end)
    if window is not None:
        lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
        some &= lowest[:, None] - highest < window
        every &= highest[:, None] - lowest < window
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=BLOCK,
        mask_mod=_visibility(ends, positions, window),
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are set, and the columns with those first."""
    flags = blocks[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
