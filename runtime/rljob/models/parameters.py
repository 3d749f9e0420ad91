"""Counts a model's parameters from its files. Free of torch."""

import contextlib
import json
import math
from pathlib import Path

from rljob.api.training import Model
from rljob.models import hub
from rljob.models.families import text_config

LONGEST_HEADER = 100 << 20
"""As in safetensors."""


def count_parameters(model: Model, commit: str | None) -> int:
    """By the files' headers if they are here, and else by their size. Zero if neither is known."""
    weights, config = hub.find_weights(model, commit), hub.read_config(model, commit)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        counts: dict[str, int] = {}
        for name in weights.files:
            counts |= _tensors(weights.snapshot / name)
        if config.get("tie_word_embeddings") and any("embed" in name for name in counts):
            counts.pop("lm_head.weight", None)
        return sum(counts.values())
    dtypes = [
        one.get(key) for one in (config, text_config(config)) for key in ("dtype", "torch_dtype")
    ]
    return weights.size // (4 if "float32" in dtypes else 2)


def _tensors(file: Path) -> dict[str, int]:
    """How many numbers each tensor in a safetensors file has."""
    with file.open("rb") as stream:
        if (length := int.from_bytes(stream.read(8), "little")) > LONGEST_HEADER:
            raise ValueError(f"{file} is not a safetensors file")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {name: math.prod(tensor["shape"]) for name, tensor in header.items()}
