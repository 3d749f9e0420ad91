"""Full weights as a model's folder has them: shards under the base checkpoint's names."""

import itertools
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rljob.api.training import Model
from rljob.learner.model.dequantize import StoredTensors
from rljob.learner.model.loading import CausalLM
from rljob.learner.weights.full import trained_parameters
from rljob.models import hub
from rljob.models.companions import companions, plain_config
from rljob.models.families import family_of
from rljob.store.layout import MODEL_CONFIG, MODEL_INDEX, shard_file

SHARD_BYTES = 256 << 20
USUAL_SHARDS = 48
"""A large model gets larger shards, so that it has about this many."""


class ModelShards:
    """Says which tensors each shard has, and writes them as vLLM and transformers read them."""

    def __init__(self, model: CausalLM, settings: Model, commit: str | None) -> None:
        self._model, self._settings, self._commit = model, settings, commit
        family = family_of(model.config.to_dict())
        self._transposed = bool(family and family.mixture and family.mixture.transposed)
        trained, state = trained_parameters(model), model.state_dict(keep_vars=True)
        trained_or_tied = set(trained.values())
        frozen = {name: one for name, one in state.items() if one not in trained_or_tied}
        limit = max(SHARD_BYTES, sum(one.nbytes for one in state.values()) // USUAL_SHARDS)
        self.trained = _cut(trained, limit)
        """The parameters of each shard that training changes. These shards come first."""

        # What transformers does not load, vLLM may use, such as layers that predict several tokens.
        base = StoredTensors(settings, commit, torch.device("cpu")).tensors(None, model.dtype)
        self._as_base = self._stored_names(trained | frozen) <= base.keys()
        unloaded = sorted(base.keys() - self._stored_names(state)) if self._as_base else []
        fixed = self.stored(frozen) | {name: base[name][...] for name in unloaded}
        self.fixed = [{name: fixed[name] for name in names} for names in _cut(fixed, limit)]
        """The tensors of each other shard, as they are stored."""

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Undo what transformers does as it loads: it renames tensors, and joins experts."""
        plain = {name: tensor.detach() for name, tensor in tensors.items()}
        return {
            name: tensor.mT if self._transposed and ".experts." in name else tensor
            for name, tensor in revert_weight_conversion(self._model, plain).items()
        }

    def complete(self, folder: Path) -> None:
        """Add all else to a folder with the trained shards, which `path` has named."""
        for number, tensors in enumerate(self.fixed, len(self.trained)):
            write_shard(tensors, self.path(folder, number))
        shards = sorted(folder.glob("*.safetensors"))
        files: dict[str, str] = {}
        for shard in shards:
            with safetensors.safe_open(shard, "pt") as file:
                files |= dict.fromkeys(file.keys(), shard.name)
        size = sum(shard.stat().st_size for shard in shards)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        config = self._model.config.to_diff_dict()
        if self._as_base:
            config = hub.read_config(self._settings, self._commit)
        config = plain_config(config, self._settings.dtype)
        for name, content in (MODEL_INDEX, index), (MODEL_CONFIG, config):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")
        for relative, path in companions(self._settings, self._commit).items():
            (folder / relative).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / relative)

    def path(self, folder: Path, number: int) -> Path:
        return folder / shard_file(number + 1, len(self.trained) + len(self.fixed))

    def _stored_names(self, tensors: Mapping[str, Tensor]) -> set[str]:
        shapes = {name: torch.empty(one.shape, device="meta") for name, one in tensors.items()}
        return set(self.stored(shapes))


def write_shard(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file. With no `metadata`, equal tensors give equal bytes."""
    plain = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    safetensors.torch.save_file(plain, path, metadata={"format": "pt", **metadata})


def _cut(tensors: Mapping[str, Tensor], limit: int) -> list[list[str]]:
    """Share the names out in their order. A module's stay together, to be converted together."""
    shards: list[list[str]] = []

    def size(names: Iterable[str]) -> int:
        return sum(tensors[name].nbytes for name in names)

    for _, group in itertools.groupby(tensors, lambda name: name.rpartition(".")[0]):
        names = list(group)
        if shards and size(shards[-1]) + size(names) <= limit:
            shards[-1] += names
        else:
            shards.append(names)
    return shards
