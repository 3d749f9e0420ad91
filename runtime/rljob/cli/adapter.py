"""Whether a folder on this computer holds a whole PEFT adapter. Free of torch and safetensors."""

import contextlib
import json
from pathlib import Path

from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def is_whole(adapter: Path) -> bool:
    """Whether the weights are as long as their safetensors header says, and the config valid."""
    length = (adapter / ADAPTER_WEIGHTS).stat().st_size
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        with (adapter / ADAPTER_WEIGHTS).open("rb") as file:
            table = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), length)))
            table.pop("__metadata__", None)
            end = file.tell() + max(tensor["data_offsets"][1] for tensor in table.values())
        config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        return bool(end == length and config["peft_type"])
    return False
