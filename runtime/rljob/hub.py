"""Pins a model to a commit, and reads its configuration. Free of torch, so it is quick."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download

from rljob.api.errors import JobError
from rljob.api.training import Model


class HubUnreachable(JobError):
    """Ends a job that is just starting. One that has run before waits for the hub."""


def resolve(model: Model) -> str | None:
    """The commit that `model.revision` names now, or None for a path."""
    path = _config_file(model, model.revision)
    return None if model.name.startswith("/") else path.parent.name


def read_config(model: Model, commit: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(_config_file(model, commit).read_text()))
    except (ValueError, TypeError) as problem:
        message = f"the config.json of {model.name} is not valid: {problem}"
        raise JobError("InvalidModel", message) from None


def _config_file(model: Model, revision: str | None) -> Path:
    if model.name.startswith("/"):
        if not (path := Path(model.name, "config.json")).is_file():
            raise JobError("InvalidModel", f"model.name: there is no file {path}")
        return path
    try:
        return Path(hf_hub_download(model.name, "config.json", revision=revision))
    except errors.GatedRepoError:
        cause = "is gated: accept its terms on the hub, and set HF_TOKEN in env"
    except errors.RepositoryNotFoundError:
        cause = "is not on the hub: check the name, and HF_TOKEN in env if it is private"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision!r}"
    except errors.LocalEntryNotFoundError as problem:
        cause = f"is not in the cache, and the hub did not give it ({problem.__cause__ or problem})"
        if not constants.HF_HUB_OFFLINE:
            raise HubUnreachable("InvalidModel", f"model.name: {model.name} {cause}") from None
    except errors.EntryNotFoundError:
        cause = "has no config.json, so it is not a transformers model"
    except errors.HFValidationError as problem:
        cause = f"is not a valid hub id: {problem}"
    except errors.HfHubHTTPError as problem:
        if problem.response.status_code not in (401, 403, 404):
            raise
        cause = f"was refused by the hub: check the name, and HF_TOKEN in env ({problem})"
    raise JobError("InvalidModel", f"model.name: {model.name} {cause}")
