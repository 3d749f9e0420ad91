"""Sampling from a vLLM that returns the tokens which top-p and top-k kept."""

from typing import Any

SAMPLING_MASK = "return-sampling-mask"
"""The flag that makes it do so."""
WHOLE_VOCABULARY = 1 << 30
"""A top-k that leaves nothing out."""


def with_mask(sampling: dict[str, Any], top_k: int = WHOLE_VOCABULARY) -> dict[str, Any]:
    """The same request for such a vLLM, which needs a top-k and refuses a temperature of 0."""
    if sampling.get("temperature") == 0:
        return sampling | {"temperature": 1.0, "top_k": 1}
    return sampling | {"top_k": top_k} if sampling.get("top_k") in (None, 0, -1) else sampling
