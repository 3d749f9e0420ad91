"""Folds an adapter into its base model, for programs that know nothing of LoRA."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.utils.peft_utils import find_adapter_config_file

from rljob.api.training import Model
from rljob.cli.results.base_model import BaseModelSource
from rljob.core.errors import JobError, Reason, TransientError
from rljob.learner.model.dequantize import LazyTensor, StoredTensors
from rljob.learner.model.loading import CausalLM, from_pretrained
from rljob.learner.weights.lora_files import WRAPPED_LAYERS, in_wrapper
from rljob.models import hub
from rljob.models.companions import companions, fetch_companions, plain_config
from rljob.models.families import family_of
from rljob.models.quantization import quantization_of
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS

CPU = torch.device("cpu")
WEIGHTS, INDEX = hub.WEIGHTS[:2]


def merge(
    adapter: Path, target: Path, base: BaseModelSource, dtype: str, *, trust_remote_code: bool
) -> None:
    """Write the merged model."""
    name, commit = base.locate()
    # Not validated, as a merge takes more dtypes than a job.
    settings = Model.model_construct(name=name, dtype=dtype, trust_remote_code=trust_remote_code)  # type: ignore[arg-type]
    transformers.logging.disable_progress_bar()
    try:
        if find_adapter_config_file(name, revision=commit):  # transformers would apply it too
            raise ValueError(f"it holds an adapter ({ADAPTER_CONFIG}). Move that out")
        model = from_pretrained(settings, commit, CPU)
        fetch_companions(settings, commit)
        files = companions(settings, commit)
        if not any(path.name.startswith(("tokenizer", "vocab")) for path in files):
            raise ValueError("it has no tokenizer")
    except (OSError, ValueError, RuntimeError, SafetensorError, TransientError) as problem:
        cause = " ".join(str(problem).split())
        if "trust_remote_code" in cause:
            cause = "it has code of its own. To run that here, give --trust-remote-code"
        message = f"cannot load the base model {name}: {cause}"
        raise JobError(Reason.INVALID_MODEL, message) from None
    try:
        merged = _fold(model, adapter)
    except (RuntimeError, ValueError) as problem:
        cause = " ".join(str(problem).split())[:300]
        raise JobError(Reason.INVALID_MODEL, f"the adapter does not fit {name}: {cause}") from None
    merged.save_pretrained(target)
    _restore_layout(target, settings, commit, merged.dtype)
    for relative, path in files.items():
        (target / relative).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target / relative)


@torch.no_grad()
def _fold(model: CausalLM, adapter: Path) -> CausalLM:
    config: Any = PeftConfig.from_pretrained(str(adapter))
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    if any(path.startswith(WRAPPED_LAYERS) for path, _ in model.named_modules()):
        tensors = {in_wrapper(name): tensor for name, tensor in tensors.items()}
        if not isinstance(config.target_modules, str):
            config.target_modules = {in_wrapper(path) for path in config.target_modules}
    adapted: Any = PeftModel(model, config)
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        save_file(tensors, Path(scratch, ADAPTER_WEIGHTS))
        missing = adapted.load_adapter(scratch, "default", torch_device="cpu").missing_keys
    # PEFT accepts tensors that it has no place for, and places that get none.
    if len(tensors) != (places := sum(".lora_" in key for key in adapted.state_dict())):
        raise ValueError(f"it has {len(tensors)} tensors, and the model takes {places}")
    if missing:
        raise ValueError(f"it has no tensor for {missing[0]}")
    return adapted.merge_and_unload(safe_merge=True)


def _restore_layout(target: Path, base: Model, commit: str | None, dtype: torch.dtype) -> None:
    """Give the saved model the base's config, and the tensors that transformers did not load.

    vLLM may use those, such as the layers that predict several tokens. If transformers renamed
    the tensors, the base's would not fit, and what it saved stands.
    """
    config = hub.read_config(base, commit)
    theirs = StoredTensors(base, commit, CPU).tensors(quantization_of(config), dtype)
    if (family := family_of(config)) and family.mixture and family.mixture.transposed:
        _transpose_experts(target)
    ours = StoredTensors(Model.model_construct(name=str(target.resolve())), None, CPU).files
    if ours.keys() <= theirs.keys():
        config = plain_config(config, str(dtype).removeprefix("torch."))
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if extra := {name: tensor for name, tensor in theirs.items() if name not in ours}:
            _add_shard(target, ours, extra)


def _transpose_experts(target: Path) -> None:
    for path in target.glob("*.safetensors"):
        tensors = {
            name: tensor.mT.contiguous() if ".experts." in name else tensor.clone()
            for name, tensor in load_file(path).items()
        }
        save_file(tensors, path, metadata={"format": "pt"})


def _add_shard(target: Path, files: dict[str, str], tensors: dict[str, LazyTensor]) -> None:
    if (target / WEIGHTS).exists():  # Loaders would take it, and ignore the index.
        files = dict.fromkeys(files, (target / WEIGHTS).rename(target / "model-1.safetensors").name)
    shard = "model-extra.safetensors"
    values = {name: tensor[...].contiguous() for name, tensor in tensors.items()}
    save_file(values, target / shard, metadata={"format": "pt"})
    files = files | dict.fromkeys(tensors, shard)
    size = sum((target / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (target / INDEX).write_text(json.dumps(index, indent=2) + "\n")
