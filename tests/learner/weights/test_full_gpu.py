"""Full weights on a GPU, against the plain way."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rljob.api.errors import JobError
from rljob.learner.optimizer import Optimizer
from tests.learner.distributed.ranks import Ranks
from tests.learner.helpers import (
    assert_same,
    full_spec,
    gradient_of,
    groups,
    saved,
    start,
    tensors_of,
)
from tests.learner.test_gpu import TRAINING, long_groups, pytestmark  # noqa: F401

WEIGHTS = "model.safetensors"
LOSS = {"loss": {"klCoefficient": 0.1, "entropyCoefficient": 0.1}}


def test_compiled_passes_give_every_parameter_the_plain_gradient(model_of):
    model = model_of("qwen3", tie_word_embeddings=True)
    spec = full_spec(model, gpus=1, training=TRAINING | LOSS)
    fast, plain = start(spec), start(spec, mode="alone")
    found, expected = (
        learner.weights.split(gradient_of(learner, long_groups())[0]) for learner in (fast, plain)
    )
    assert fast.forward.mode == "compiled"
    for name, part in expected.items():
        assert_same(found[name], part, 5e-3)


def test_bfloat16_stays_compiled_at_any_width(model_of):
    """The reference is on the CPU and in float32, one sequence at a time."""
    model = model_of("qwen3", tie_word_embeddings=True)
    fast = start(full_spec(model, dtype="bfloat16", gpus=1))
    with torch._dynamo.config.patch(error_on_recompile=True):
        gradient, _ = gradient_of(fast, long_groups())
        gradient_of(fast, groups(count=6, size=4, prompt=300, completion=700))
    assert fast.forward.mode == "compiled"
    assert_same(gradient.cpu(), gradient_of(start(full_spec(model)), long_groups())[0], 0.05)


def test_a_model_whose_optimiser_would_not_fit_is_refused_before_it_is_compiled(model_of):
    spec = full_spec(model_of("qwen3", num_hidden_layers=8, intermediate_size=16384), gpus=1)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 3 * (Path(spec.model.name) / WEIGHTS).stat().st_size
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(JobError, match="does not fit") as raised:
            start(spec)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "beside the model" in str(raised.value.__cause__)


def test_sharded_ranks_train_save_and_resume_over_nccl(dense, tmp_path):
    """On every GPU that there is, up to four."""
    trainer = {"gpus": min(torch.cuda.device_count(), 4), "shardModel": True}
    spec = full_spec(dense, dtype="bfloat16", trainer=trainer)
    plain, ranks, checkpoint = start(full_spec(dense), mode="alone"), Ranks(), None
    driver = ranks.driver
    try:
        for step in (1, 2):
            driver.start(spec, None, checkpoint)
            norms = []
            for learner in driver, plain:
                learner.accumulate(long_groups())
                norms.append(learner.update(spec.training, step, True).metrics["gradNorm"])
            assert norms[0] == pytest.approx(norms[1], rel=0.05)
            checkpoint = saved(driver, tmp_path / str(step))
            served = tensors_of(file.path for file in driver.export(tmp_path, []).files)
            stored = tensors_of(checkpoint.glob("model/*.safetensors"))
            torch.testing.assert_close(stored, served, rtol=0, atol=0)
    finally:
        ranks.kill()


def test_the_optimiser_reaches_weights_beyond_a_32_bit_index(dense):
    count = 2**31 + 2**20
    if torch.cuda.mem_get_info()[0] < 20 * count:
        pytest.skip("the GPU has less than 40 GiB free")
    weights = SimpleNamespace(master=torch.zeros(count, device="cuda"), refresh=lambda: None)
    Optimizer(weights).step(torch.ones_like(weights.master), 0, full_spec(dense).training, 0.5)
    assert [float(end) for end in weights.master.aminmax()] == pytest.approx([-0.5, -0.5])
    del weights
    torch.cuda.empty_cache()
