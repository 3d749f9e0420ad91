"""Pins a model to a commit, and finds its files. Free of torch, so it is quick."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download

from rljob.api.training import Model
from rljob.core.errors import Reason, TransientError
from rljob.models.families import invalid

WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
"""The files that hold or list weights, in the order in which transformers looks for them."""


@dataclass(frozen=True)
class ModelFiles:
    """The files that hold a base model's weights."""

    snapshot: Path
    """The commit's folder in the cache."""
    files: list[str]
    size: int
    """Their bytes in all, or zero if that is not known."""

    @property
    def missing(self) -> list[str]:
        return [name for name in self.files if not (self.snapshot / name).exists()]


def resolve(model: Model) -> str | None:
    """The commit that `model.revision` names now, or None for a path."""
    path = download(model, model.revision, "config.json")
    return None if model.name.startswith("/") else path.parent.name


def read_config(model: Model, commit: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(download(model, commit, "config.json").read_text()))
    except (ValueError, TypeError) as problem:
        raise invalid(f"the config.json of {model.name} is not valid: {problem}") from None


def find_weights(model: Model, commit: str) -> ModelFiles:
    """The files that transformers and vLLM will want. A full cache answers without the hub."""
    snapshot = download(model, commit, "config.json").parent
    for name in sorted(WEIGHTS, key=lambda name: not (snapshot / name).exists()):
        if (size := _size(model, commit, snapshot / name)) is None:
            continue
        if not name.endswith(".json"):
            return ModelFiles(snapshot, [name], size)
        path = download(model, commit, name)
        try:
            index = json.loads(path.read_text())
            size = int(index.get("metadata", {}).get("total_size", 0))
            return ModelFiles(snapshot, sorted(set(index["weight_map"].values())), size)
        except (ValueError, TypeError, KeyError, AttributeError) as problem:
            raise invalid(f"the {name} of {model.name} is not valid: {problem!r}") from None
    return ModelFiles(snapshot, [], 0)  # loading the model will say what is wrong


def download(model: Model, revision: str | None, name: str) -> Path:
    if model.name.startswith("/"):
        if not (path := Path(model.name, name)).is_file():
            raise invalid(f"model.name: there is no file {path}")
        return path
    with _explained(model, revision, name):
        return Path(hf_hub_download(model.name, name, revision=revision))


def _size(model: Model, commit: str, path: Path) -> int | None:
    """The size of one of the model's files, or None if it has no such file."""
    if path.exists():
        return path.stat().st_size
    with _explained(model, commit, path.name), contextlib.suppress(errors.RemoteEntryNotFoundError):
        return hf_hub_download(model.name, path.name, revision=commit, dry_run=True).file_size or 0
    return None


@contextlib.contextmanager
def _explained(model: Model, revision: str | None, name: str) -> Iterator[None]:
    """Turn the hub client's errors into ours, which name the remedy."""
    subject = f"model.name: {model.name}"
    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "is gated: accept its terms on the hub, and set HF_TOKEN in env"
    except errors.RepositoryNotFoundError:
        cause = "is not on the hub: check the name, and HF_TOKEN in env if it is private"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision!r}"
    except errors.LocalEntryNotFoundError as problem:
        cause = f"is not in the cache, and the hub did not give it ({problem.__cause__ or problem})"
        if not constants.HF_HUB_OFFLINE:
            raise TransientError(Reason.INVALID_MODEL, f"{subject} {cause}") from None
    except errors.EntryNotFoundError:
        cause = f"has no {name}, so it is not a transformers model"
    except errors.HFValidationError as problem:
        cause = f"is not a valid hub id: {problem}"
    except errors.HfHubHTTPError as problem:
        if problem.response.status_code not in (401, 403, 404):
            raise
        cause = f"was refused by the hub: check the name, and HF_TOKEN in env ({problem})"
    raise invalid(f"{subject} {cause}")
