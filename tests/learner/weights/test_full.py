"""Full weights on one rank: the gradient, the files and the checkpoints."""

import asyncio
import json
import threading
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch

from rljob.api.errors import JobError
from rljob.learner import unfinished
from rljob.learner.loss.builtin import divergence
from rljob.learner.model.loading import auto_class
from rljob.learner.weights import full_checkpoint, full_files
from rljob.models.families import FAMILIES
from tests.learner.helpers import (
    as_demonstration,
    as_sampled,
    assert_same,
    fail_in_backward,
    full_spec,
    gradient_of,
    groups,
    picture_groups,
    plain_logprobs,
    saved,
    soak,
    start,
    tensors_of,
    with_random_routing,
)
from tests.models import tiny_model

TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    return auto_class(config).from_pretrained(folder, attn_implementation="eager").eval()


def assert_autograd(learner, gradient, model, loss):
    """`loss` is of `model`, which transformers has loaded and nothing of ours has touched."""
    found = learner.weights.split(gradient)
    names = [name for name, _ in model.named_parameters() if name in found]
    assert names == list(found)
    expected = torch.autograd.grad(loss, [*map(model.get_parameter, names)], materialize_grads=True)
    scale = max(part.norm() for part in expected)
    for name, part in zip(names, expected, strict=True):
        assert (found[name] - part.flatten()).norm() <= 1e-4 * part.norm() + 1e-6 * scale, name
    return names


def policy_gradient_loss(model, data, temperature=1.0):
    total = 0
    for one in data:
        weights = torch.from_numpy(one.advantages * one.weights)[1:]
        total -= (plain_logprobs(model, one.tokens, temperature) * weights).sum()
    return total / sum(one.weights.sum() for one in data)


@pytest.mark.parametrize(
    ("family", "config", "mode"),
    [
        ("llama", TIED, "packed"),
        ("llama", UNTIED, "packed"),
        ("qwen3", TIED, "alone"),
        ("gemma2", {}, "packed"),
        ("qwen3_moe", {}, "packed"),
        ("gpt2", {}, None),
    ],
)
def test_the_gradient_is_autograds_on_every_parameter(model_of, family, config, mode):
    folder = model_of(family, **config)
    spec = full_spec(folder, training={"microBatchTokens": 48}, rollout={"temperature": 0.7})
    learner, model = start(spec, mode=mode), load(folder)
    data = as_sampled(learner, groups(count=3), 0.7)
    gradient, _ = gradient_of(learner, data)
    names = assert_autograd(learner, gradient, model, policy_gradient_loss(model, data, 0.7))
    assert names == [name for name, _ in model.named_parameters()]
    assert ("lm_head.weight" in names) != model.config.tie_word_embeddings


def test_compiled_passes_give_the_same_gradient(model_of, compiling_with):
    compiling_with("aot_eager")
    loss = {"klCoefficient": 0.1, "entropyCoefficient": 0.1}
    spec = full_spec(model_of("qwen3", **TIED), training={"microBatchTokens": 256, "loss": loss})
    compiled, data = start(spec, mode="compiled"), groups()
    assert_same(gradient_of(compiled, data)[0], gradient_of(start(spec), data)[0])
    assert compiled.forward.mode == "compiled"


def test_the_kl_term_is_towards_the_base_model_also_after_a_resume(dense, tmp_path):
    loss = {"klCoefficient": 0.5, "entropyCoefficient": 0.1}
    spec = full_spec(dense, training={"loss": loss, "learningRate": 0.01})
    first = start(spec)
    first.accumulate([*map(as_demonstration, groups())])
    first.update(spec.training, 1, True)
    learner = start(spec, checkpoint=saved(first, tmp_path))
    model, base, data = load(tmp_path / "model"), load(dense), as_sampled(learner, groups(seed=1))
    gradient, metrics = gradient_of(learner, data)

    penalty = 0
    for one in data:
        apart = plain_logprobs(base, one.tokens).detach() - plain_logprobs(model, one.tokens)
        logits = model(torch.tensor(one.tokens[None, :-1]).long()).logits[0]
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        penalty += (0.5 * divergence(apart) - 0.1 * entropy)[one.trained[1:]].sum()
    loss = policy_gradient_loss(model, data) + penalty / sum(one.weights.sum() for one in data)
    assert metrics["kl"] > 1e-3
    assert_autograd(learner, gradient, model, loss)


def test_replay_trains_the_recorded_experts_and_the_router(model_of):
    learner = start(full_spec(model_of("qwen3_moe"), routerReplay={"enabled": True}))
    data = with_random_routing([*map(as_demonstration, groups())], layers=3, experts=3)
    parts = learner.weights.split(gradient_of(learner, data)[0])
    experts = parts["model.layers.1.mlp.experts.down_proj"].view(8, -1)
    assert experts.any(1).tolist() == [True] * 3 + [False] * 5
    assert parts["model.layers.1.mlp.gate.weight"].any()


def test_pictures_train_the_language_model_and_not_the_tower(model_of):
    folder = model_of("qwen3_vl")
    learner, model = start(full_spec(folder)), load(folder)
    data, loss = picture_groups(learner), 0
    for one, inputs in data:
        logprobs = model(**inputs).logits[0, :-1].log_softmax(-1)
        loss -= logprobs.gather(1, inputs["input_ids"][0, 1:, None])[one.trained[1:]].sum()
    gradient, _ = gradient_of(learner, [as_demonstration(one) for one, _ in data])
    names = assert_autograd(learner, gradient, model, loss / (7 * len(data)))
    assert names == [name for name, _ in model.named_parameters() if ".visual." not in name]


def test_a_pass_that_runs_out_of_memory_is_not_counted_twice(dense):
    learner, data, failures = start(full_spec(dense)), groups(), iter([True])
    expected, _ = gradient_of(learner, data)
    fail_in_backward(learner, torch.OutOfMemoryError(), lambda: next(failures, False))
    assert_same(gradient_of(learner, data)[0], expected)
    assert not list(failures)


def test_steps_too_small_for_bfloat16_add_up_in_the_master_weights(dense, tmp_path):
    spec = full_spec(dense, dtype="bfloat16", training={"learningRate": 1e-6})
    learner = start(spec)
    before, changed = learner.weights.master.clone(), []
    for step in range(1, 9):
        learner.accumulate([*map(as_demonstration, groups())])
        learner.update(spec.training, step, True)
        served = torch.cat([*map(learner.weights.served, learner.weights.shapes)])
        assert served.equal(learner.weights.master.bfloat16())
        changed.append(float((served != before).float().mean()))
    assert (
        0 < 3 * changed[0] < changed[-1] < 0.5 < (learner.weights.master != before).float().mean()
    )


MAIN = ("qwen3_moe", "qwen3_vl_moe", "gemma3", "gemma4")


@pytest.mark.parametrize("family", [f if f in MAIN else soak(f) for f in FAMILIES])
def test_the_untrained_model_is_written_as_the_base_is_stored(model_of, tmp_path, family):
    learner = start(full_spec(folder := model_of(family)))
    expected = safetensors.torch.load_file(folder / "model.safetensors")
    exported = [file.path for file in learner.export(tmp_path, None).files]
    result = saved(learner, tmp_path / "checkpoint") / "model"
    for paths in exported, result.glob("*.safetensors"):
        torch.testing.assert_close(tensors_of(paths), expected, rtol=0, atol=0)
    assert {path.name for path in folder.iterdir() if "safetensors" not in path.name} == {
        path.name for path in result.iterdir() if "safetensors" not in path.name
    }
    torch.testing.assert_close(load(result).state_dict(), load(folder).state_dict())


def test_tensors_that_transformers_ignores_stay_and_a_stored_tied_head_goes(tmp_path):
    file = tiny_model(tmp_path / "base", "llama", **TIED) / "model.safetensors"
    tensors = safetensors.torch.load_file(file) | {"mtp.weight": torch.arange(3.0)}
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    safetensors.torch.save_file(tensors | head, file, {"format": "pt"})
    weights = start(full_spec(file.parent)).export(tmp_path, None)
    torch.testing.assert_close(tensors_of(one.path for one in weights.files), tensors)


def step(learner, spec, number, last=True):
    learner.accumulate(groups(seed=number))
    return learner.update(spec.training, number, last)


def test_a_resume_goes_on_bit_for_bit(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(full_files, "SHARD_BYTES", 1 << 16)
    spec = full_spec(dense, dtype="bfloat16")
    steady = start(spec)
    step(steady, spec, 1)
    step(steady, spec, 2, last=False)  # half a step, which the checkpoint must leave out
    resumed, steady = start(spec, checkpoint=saved(steady, tmp_path / "one")), start(spec)
    assert len(list(tmp_path.glob("one/training/*"))) > 1
    step(steady, spec, 1)
    assert step(resumed, spec, 2) == step(steady, spec, 2)
    ours, theirs = (one.export(tmp_path, []) for one in (resumed, steady))
    assert [one.digest for one in ours.files] == [one.digest for one in theirs.files]
    assert ours.probe == theirs.probe is not None


def test_training_goes_on_while_a_checkpoint_is_written(dense, tmp_path, monkeypatch):
    disk, write = threading.Event(), full_checkpoint.write_shard
    monkeypatch.setattr(
        full_checkpoint, "write_shard", lambda *a, **k: disk.wait(60) and write(*a, **k)
    )
    learner = start(spec := full_spec(dense))
    step(learner, spec, 1)
    expected = learner.weights.master.clone()
    learner.save(tmp_path)
    step(learner, spec, 2)
    assert not list(tmp_path.rglob("*.safetensors"))
    disk.set()
    asyncio.run(unfinished.wait(tmp_path))
    assert start(spec, checkpoint=tmp_path).weights.master.equal(expected)
    assert not learner.weights.master.equal(expected)


def test_a_checkpoint_that_cannot_be_written_says_why_and_the_next_one_is(dense, tmp_path):
    learner = start(full_spec(dense))
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/model").touch()
    with pytest.raises(OSError, match=r"cannot write it to its own disk: .*File exists"):
        saved(learner, tmp_path / "bad")
    assert (saved(learner, tmp_path / "good") / "model/config.json").exists()


def test_a_checkpoint_that_finds_no_memory_does_not_spoil_the_next(dense, tmp_path, monkeypatch):
    learner = start(full_spec(dense))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="MemoryError"):
        patch.setattr(learner.weights, "split", Mock(side_effect=MemoryError))
        saved(learner, tmp_path / "bad")
    assert (saved(learner, tmp_path / "good") / "model/config.json").exists()


def test_an_optimiser_that_does_not_fit_names_the_remedy(dense, monkeypatch):
    learner = start(spec := full_spec(dense))
    monkeypatch.setattr(torch.optim.AdamW, "step", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(JobError, match=r"does not fit .* Raise trainer\.gpus"):
        step(learner, spec, 1)


def test_a_checkpoint_of_another_shape_is_refused_by_name(dense, model_of, tmp_path):
    saved(start(full_spec(dense)), tmp_path)
    with pytest.raises(JobError, match=r"layers.0.mlp.down_proj.weight is \[.*\] there and"):
        start(full_spec(model_of("qwen3", intermediate_size=48)), checkpoint=tmp_path)
