"""FlexAttention, set up for packs."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.flex_attention import flex_attention_forward

PACKED_ATTENTION = "packed_flex_attention"
WIDEST_HEAD = 256
"""With wider heads, as in Gemma 4, FlexAttention's usual three stages overflow shared memory."""


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    # In the backward pass, one GPU program goes through all the queries of a block of keys, and a
    # shared prompt has very many. With keys for each head, that work is spread over more programs.
    key, value = (_repeat(part, query.shape[1] // part.shape[1]) for part in (key, value))
    kernel: dict[str, Any] = {"IS_DIVISIBLE": True}  # Packs are padded to whole blocks.
    if query.shape[-1] > WIDEST_HEAD:
        kernel["fwd_num_stages"] = 2
    options["kernel_options"] = kernel
    return flex_attention_forward(module, query, key, value, *args, **options)


def _repeat(heads: Tensor, times: int) -> Tensor:
    """Repeat each head of [1, heads, tokens, size], and keep a token's together in memory."""
    return heads.transpose(1, 2).repeat_interleave(times, 2).transpose(1, 2) if times > 1 else heads


AttentionInterface.register(PACKED_ATTENTION, _attend)
