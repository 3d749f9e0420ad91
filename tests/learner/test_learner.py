"""One rank's updates, and saving and restoring them."""

import json
import math

import pytest
import safetensors.torch
import torch

from rljob.core.learner import Learner
from rljob.learner.client import start_local
from tests.learner.helpers import (
    as_sampled,
    groups,
    make_spec,
    start,
    trained,
    with_advantage,
)


def take_step(learner, spec, step, last=True):
    learner.accumulate(groups(seed=step))
    return learner.update(spec.training, step, last)


def saved(learner, folder):
    learner.save(folder)
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_favours_the_sequence_with_the_advantage(dense, dtype):
    spec = make_spec(dense, dtype=dtype)
    learner, (good, bad) = start(spec), groups(count=1, size=2)
    data = [with_advantage(good, 1.0), with_advantage(bad, -1.0)]
    before = as_sampled(learner, data)
    for step in (1, 2, 3):
        learner.accumulate(as_sampled(learner, data))
        learner.update(spec.training, step, True)
    after = as_sampled(learner, data)
    assert after[0].logprobs.sum() > before[0].logprobs.sum() + 1
    assert after[1].logprobs.sum() < before[1].logprobs.sum() - 1


def spoilt_update(learner, spec, fault, value):
    data = groups()
    hook = learner.weights.parameters[0].register_hook(
        lambda gradient: gradient * value if fault == "gradient" else gradient
    )
    if fault == "advantage":
        data[0] = with_advantage(data[0], value)
    elif fault == "logprob":
        data[0].logprobs[-1] = value
    learner.accumulate(data)
    update = learner.update(spec.training, 2, True)
    hook.remove()
    return update


def test_what_is_not_finite_reaches_neither_weights_nor_optimiser(dense, tmp_path):
    spec = make_spec(dense)
    learner, untouched = trained(spec), trained(spec)
    take_step(learner, spec, 1)
    for fault in ("advantage", "logprob", "gradient"):
        for value in (math.nan, math.inf):
            update = spoilt_update(learner, spec, fault, value)
            assert not update.applied, (fault, value)
            json.dumps(update.metrics, allow_nan=False)

    assert take_step(learner, spec, 3).applied
    for step in (1, 3):
        take_step(untouched, spec, step)
    assert saved(learner, tmp_path / "a") == saved(untouched, tmp_path / "b")


def test_an_update_without_sequences_changes_nothing(dense, tmp_path):
    spec = make_spec(dense, training={"weightDecay": 0.5})
    learner = trained(spec)
    take_step(learner, spec, 1)
    before = saved(learner, tmp_path / "before")
    assert learner.update(spec.training, 2, True).tokens == 0
    assert saved(learner, tmp_path / "after") == before


@pytest.mark.parametrize(("dtype", "stop"), [("float32", 0), ("float32", 2), ("bfloat16", 2)])
def test_a_restored_learner_goes_on_bit_for_bit(dense, tmp_path, dtype, stop):
    spec = make_spec(dense, dtype=dtype)
    learner = start(spec)
    for step in range(1, stop + 1):
        take_step(learner, spec, step)
    learner.save(tmp_path / "stop")
    restored = start(spec, checkpoint=tmp_path / "stop")
    assert restored.policy.serialise(None) == learner.policy.serialise(None)
    for step in (stop + 1, stop + 2):
        assert take_step(restored, spec, step) == take_step(learner, spec, step)
    assert saved(restored, tmp_path / "a") == saved(learner, tmp_path / "b")


def test_saving_in_the_middle_of_a_step_gives_the_end_of_the_last(dense, tmp_path):
    spec = make_spec(dense)
    learner = start(spec)
    take_step(learner, spec, 1)
    whole = saved(learner, tmp_path / "whole")
    take_step(learner, spec, 2, last=False)
    take_step(learner, spec, 2, last=False)
    learner.accumulate(groups())
    assert saved(learner, tmp_path / "middle") == whole
    learner.update(spec.training, 2, True)
    assert saved(learner, tmp_path / "next") != whole


def test_the_seed_alone_decides_the_first_weights(dense):
    first, again, other = (
        start(make_spec(dense, training={"seed": seed})).policy.serialise(None).weights
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_exports_are_in_the_serving_dtype_and_checkpoints_in_float32(dense, tmp_path):
    learner = trained(make_spec(dense, dtype="bfloat16"))
    served = safetensors.torch.load(learner.policy.serialise(None).weights)
    kept = safetensors.torch.load(saved(learner, tmp_path)["adapter/adapter_model.safetensors"])
    assert served.keys() == kept.keys()
    for name, tensor in kept.items():
        assert (tensor.dtype, served[name].dtype) == (torch.float32, torch.bfloat16)
        assert torch.equal(tensor.bfloat16(), served[name])


@pytest.mark.soak  # Every test of `rljob run` has such a process.
async def test_the_learner_answers_from_its_own_process(dense):
    spec, child = make_spec(dense), await start_local(1)
    try:
        await child.call(Learner.start, spec, None, None)
        await child.call(Learner.accumulate, groups(seed=1))
        update = await child.call(Learner.update, spec.training, 1, True)
        assert update.metrics == pytest.approx(take_step(start(spec), spec, 1).metrics, rel=1e-4)
    finally:
        await child.close()
