"""Whether a folder here holds a whole PEFT adapter or model. Free of torch and safetensors."""

import contextlib
import json
from pathlib import Path

from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CONFIG, MODEL_INDEX

LONGEST_HEADER = 100 << 20
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def is_whole(adapter: Path) -> bool:
    """Whether the weights are as long as their safetensors header says, and the config valid."""
    with contextlib.suppress(*MALFORMED):
        whole = _is_uncut(adapter / ADAPTER_WEIGHTS)
        return whole and bool(json.loads((adapter / ADAPTER_CONFIG).read_bytes())["peft_type"])
    return False


def is_whole_model(model: Path) -> bool:
    """The same for each shard that a model's index names."""
    with contextlib.suppress(FileNotFoundError, *MALFORMED):
        shards = set(json.loads((model / MODEL_INDEX).read_bytes())["weight_map"].values())
        whole = all(_is_uncut(model / Path(shard).name) for shard in shards)
        return whole and bool(json.loads((model / MODEL_CONFIG).read_bytes())["model_type"])
    return False


def _is_uncut(weights: Path) -> bool:
    length = weights.stat().st_size
    with weights.open("rb") as file:
        if (header := int.from_bytes(file.read(8), "little")) > min(length, LONGEST_HEADER):
            return False
        table = json.loads(file.read(header))
    table.pop("__metadata__", None)
    return bool(length == 8 + header + max(one["data_offsets"][1] for one in table.values()))
