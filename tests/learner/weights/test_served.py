"""With no learner, the replicas get the very bytes that a learner would export."""

import pytest
import safetensors.torch
import torch

from rljob.core.errors import JobError
from rljob.learner.learner import TorchLearner
from rljob.learner.weights.served import StoredPolicy, export_stored
from tests.learner.helpers import make_spec, saved
from tests.models import tiny_model


def moved(spec):
    """A learner whose weights no longer fit in bfloat16."""
    learner = TorchLearner()
    learner.start(spec, None, None)
    learner.weights.master.add_(torch.randn_like(learner.weights.master) / 100)
    learner.weights.refresh()
    return learner


def described(weights):
    return [(file.digest, file.size) for file in weights.files], weights.config


@pytest.mark.parametrize(
    ("family", "dtype", "lora", "weights"),
    [
        ("qwen3", "float32", {}, "LoRA"),
        ("qwen3_moe", "bfloat16", {"experts": True}, "LoRA"),
        ("qwen3_5", "bfloat16", {}, "LoRA"),
        ("qwen3_moe", "bfloat16", {}, "Full"),
    ],
)
def test_a_checkpoint_is_served_as_at_its_step(tmp_path, monkeypatch, family, dtype, lora, weights):
    monkeypatch.setattr("rljob.learner.weights.full_files.SHARD_BYTES", 1)
    model = tiny_model(tmp_path / "model", family)
    spec = make_spec(model, dtype=dtype, lora=lora, training={"weights": weights})
    learner = moved(spec)
    policy = StoredPolicy(spec, None, saved(learner, tmp_path / "checkpoint"))
    assert described(policy.export(tmp_path)) == described(learner.export(tmp_path, None))


def test_an_adapter_to_start_from_is_served_or_refused_as_by_a_learner(tmp_path):
    model = tiny_model(tmp_path / "model")
    learner = moved(make_spec(model))
    lora = {"initFrom": str(saved(learner, tmp_path / "checkpoint") / "adapter")}
    policy = StoredPolicy(make_spec(model, lora=lora), None, None)
    assert described(policy.export(tmp_path)) == described(learner.export(tmp_path, None))
    fewer = make_spec(model, lora=lora | {"targetModules": ["q_proj"]})
    with pytest.raises(JobError, match="leave out"):
        StoredPolicy(fewer, None, None).export(tmp_path)


@pytest.mark.slow
async def test_the_base_model_gets_an_empty_adapter_and_its_weights_are_not_read(tmp_path):
    spec = make_spec(model := tiny_model(tmp_path / "model"))
    shapes = moved(spec).weights.shapes
    (model / "model.safetensors").unlink()
    (file,) = (await export_stored(StoredPolicy(spec, None, None), tmp_path)).files
    tensors = safetensors.torch.load_file(file.path)
    assert {name: tensor.shape for name, tensor in tensors.items()} == shapes
    assert not any(tensor.any() for tensor in tensors.values())
