"""What a trained model's folder takes over from its base: all but the weights. Free of torch."""

from pathlib import Path

from huggingface_hub import constants, snapshot_download

from rljob.api.training import Model
from rljob.models import hub
from rljob.models.families import Config, text_config

COMPANIONS = ["*.jinja", "*.json", "*.model", "*.py", "*.tiktoken", "*.txt", "LICENSE*"]
"""Tokenizer, processor, chat templates, generation config and the model's own code."""
NOT_COMPANIONS = ["config.json", "params.json", "*.index.json", "*quant*.json"]
"""They describe the base's weights. With `params.json`, vLLM would look for Mistral's format."""
TEMPLATES = "additional_chat_templates"


def fetch_companions(base: Model, commit: str | None) -> None:
    if not base.name.startswith("/") and not constants.HF_HUB_OFFLINE:
        with hub.explained(base, commit, "tokenizer"):
            snapshot_download(
                base.name,
                revision=commit,
                allow_patterns=COMPANIONS,
                ignore_patterns=NOT_COMPANIONS,
            )


def companions(base: Model, commit: str | None) -> dict[Path, Path]:
    """The base's fetched files that do not depend on its weights, by their paths within it."""
    folder = hub.download(base, commit, "config.json").parent
    found = {path for pattern in (*COMPANIONS, f"{TEMPLATES}/*") for path in folder.glob(pattern)}
    found -= {path for pattern in NOT_COMPANIONS for path in folder.glob(pattern)}
    return {path.relative_to(folder): path for path in found if path.is_file()}


def plain_config(config: Config, dtype: str) -> Config:
    """The config of the same model, stored unquantised in `dtype`."""
    for part in (config, text_config(config)):
        part.pop("quantization_config", None)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if part.get(key)})
    return config | {"dtype": dtype}
