"""Folds an adapter into its base model, for programs that know nothing of LoRA."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils.peft_utils import find_adapter_config_file

from rljob.core.errors import JobError, Reason
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def merge(
    adapter: Path, target: Path, base: str | None, dtype: str, *, trust_remote_code: bool
) -> None:
    """Write the merged model. By default the base is the commit that the adapter names."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    name, commit = base or config["base_model_name_or_path"], config.get("revision")
    if (name.startswith("/") or Path(name).exists()) and not Path(name).is_dir():
        message = f"the base model {name} is not a folder on this computer. Name one with --base"
        raise JobError(Reason.INVALID_MODEL, message)
    transformers.logging.disable_progress_bar()
    try:
        if find_adapter_config_file(name, revision=commit):  # transformers would apply it too
            raise ValueError(f"it holds an adapter ({ADAPTER_CONFIG}). Move that out")
        kind = PreTrainedConfig.get_config_dict(name, revision=commit)[0].get("model_type", "")
        model: Any = AutoModelForCausalLM.from_pretrained(
            name,
            revision=commit,
            dtype=dtype,
            trust_remote_code=trust_remote_code and kind not in CONFIG_MAPPING,  # as the learner
        )
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as problem:
        cause = " ".join(str(problem).split())
        if "trust_remote_code" in cause:
            cause = "it has code of its own. To run that here, give --trust-remote-code"
        message = f"cannot load the base model {name}: {cause}"
        raise JobError(Reason.INVALID_MODEL, message) from None
    try:
        with torch.no_grad():
            adapted: Any = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            # PEFT only warns of tensors that it has no place for, and of places that get none.
            places = sum(".lora_" in key for key in adapted.state_dict())
            with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
                if (tensors := len(file.keys())) != places:
                    raise ValueError(f"it has {tensors} tensors, and the model takes {places}")
            merged = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as problem:
        cause = " ".join(str(problem).split())[:300]
        raise JobError(Reason.INVALID_MODEL, f"the adapter does not fit {name}: {cause}") from None
    merged.save_pretrained(target)
    tokenizer.save_pretrained(target)
