"""Folds an adapter into its base model, for programs that know nothing of LoRA."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from rljob.api.errors import JobError
from rljob.cli.export import CONFIG


def merge(
    adapter: Path, target: Path, base: str | None, dtype: str, *, trust_remote_code: bool
) -> None:
    """The adapter's config names the model, and the commit that the run trained on."""
    config = json.loads((adapter / CONFIG).read_bytes())
    name, commit = base or config["base_model_name_or_path"], config.get("revision")
    if name.startswith("/") and not Path(name).is_dir():
        message = f"the base model {name} is not on this computer. Name a copy with --base"
        raise JobError("InvalidModel", message)
    transformers.logging.disable_progress_bar()
    try:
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
    except (OSError, ValueError) as problem:
        cause = " ".join(str(problem).split())
        if "trust_remote_code" in cause:
            cause = "it has code of its own. To run that here, give --trust-remote-code"
        raise JobError("InvalidModel", f"cannot load the base model {name}: {cause}") from None
    try:
        with torch.no_grad():
            adapted: Any = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            merged = adapted.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as problem:
        cause = " ".join(str(problem).split())[:300]
        raise JobError("InvalidModel", f"the adapter does not fit {name}: {cause}") from None
    merged.save_pretrained(target)
    tokenizer.save_pretrained(target)
