"""Quantised checkpoints under `rljob run` on a GPU, where vLLM has its weight-only kernels."""

import os

import pytest
import torch

from rljob.models.families import FAMILIES
from tests.engines import require_vllm
from tests.models import tiny_model
from tests.quantized import FORMATS, edit_config, quantize
from tests.rig import lines
from tests.runs.helpers import Run, write_job
from tests.runs.test_gpu import ENGINE

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
"""Every matrix is made of whole FP8 blocks, which are also whole tiles of Marlin's."""
KL_BOUND = 2e-4
"""Between what bfloat16's rounding costs these models, and what FP8 activations would."""
CASES = [
    ("qwen3_moe", "fp8-block", "sharded"),
    ("gpt_oss", "mxfp4", "sharded"),
    ("qwen3_moe", "ct-w4a16", "sharded"),
    ("qwen3_moe", "ct-fp8-dynamic", "whole"),
    ("qwen3_moe", "fp8-tensor", "whole"),
    *(("qwen3", form, "whole") for form in FORMATS if form not in ("mxfp4", "fp8-mistral")),
]


@pytest.mark.parametrize(("family", "form", "trainer"), CASES)
def test_both_sides_compute_with_the_same_weights(tmp_path, family, form, trainer):
    require_vllm()
    sizes = SIZES | HEADS | ({"moe_intermediate_size": 256} if family == "qwen3_moe" else {})
    model = tiny_model(tmp_path / "model", family, initializer_range=0.04, **sizes)
    quantize(model, form)
    edit_config(model, dtype="bfloat16")
    mixture = FAMILIES[family].mixture is not None
    job = write_job(
        tmp_path / "job",
        model,
        model={"dtype": "bfloat16"},
        lora={"experts": mixture},
        routerReplay={"enabled": mixture},
        rollout={"maxTokens": 32},
        inference={"gpus": 1, "gpuMemoryFraction": 0.02, "args": ENGINE},
        trainer={"gpus": 1, "shardModel": trainer == "sharded"},
    )
    with Run(job, tmp_path / "run", os.environ | {"TORCH_COMPILE_DISABLE": "1"}) as run:
        run.ends(0)

    history = lines(run.output / "metrics.jsonl")
    assert len(history) == 3
    for line in history:
        assert line["mismatchKL"] < KL_BOUND
        assert line["gradNorm"] > 1e-3
        assert not mixture or line["routingAgreement"] > 0.8
