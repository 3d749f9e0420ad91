"""The tokens at which a model's sampling stops."""

import json

from rljob.api.training import Model
from rljob.core.errors import JobError, Reason, fail_as
from rljob.models import hub

GENERATION_CONFIG = "generation_config.json"


def stop_ids(model: Model, commit: str | None) -> list[int]:
    """Those that vLLM takes from the model's settings. It adds the tokenizer's own."""
    try:
        path = hub.download(model, commit, GENERATION_CONFIG)
    except JobError:  # it has none
        config = hub.read_config(model, commit)
        ids = config.get("eos_token_id") or (config.get("text_config") or {}).get("eos_token_id")
    else:
        with fail_as(Reason.INVALID_MODEL, f"{path.name} of {model.name}", ValueError, TypeError):
            ids = dict(json.loads(path.read_bytes())).get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())
