"""Every family under `rljob run` on a GPU, whose expert kernels are not those of a CPU."""

import os

import pytest
import torch

from tests.engines import require_vllm
from tests.models import MOE_FAMILIES, tiny_model
from tests.rig import lines
from tests.runs.helpers import Run, write_job

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
"""The only sizes that vLLM's kernels for latent attention take."""
WIDE = {"hidden_size": 128}
"""For families in which vLLM divides it by the heads, and does not read `head_dim`."""
SIZES = {"deepseek_v3": LATENT, "granitemoe": WIDE, "olmoe": WIDE}
GRAPHS_ALONE = '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'
ENGINE = [f"-cc={GRAPHS_ALONE}", "--kv-cache-memory-bytes=100000000", "--max-num-seqs=8"]


@pytest.mark.parametrize("experts", [True, False], ids=["experts", "linear"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_mixture_of_experts_trains_with_replay(tmp_path, family, experts):
    require_vllm()
    sizes = {"head_dim": 64} | SIZES.get(family, {})
    job = write_job(
        tmp_path / "job",
        tiny_model(tmp_path / "model", family, initializer_range=0.05, **sizes),
        model={"dtype": "bfloat16"},
        lora={"experts": experts},
        routerReplay={"enabled": True},
        inference={"gpus": 1, "gpuMemoryFraction": 0.02, "args": ENGINE},
        trainer={"gpus": 1},
    )
    with Run(job, tmp_path / "run", os.environ | {"TORCH_COMPILE_DISABLE": "1"}) as run:
        run.ends(0)

    history = lines(run.output / "metrics.jsonl")
    assert len(history) == 3
    for line in history:
        assert line["routingAgreement"] > 0.8  # by chance it is under 0.1
        assert line["routingUnrecorded"] == 0
        assert line["mismatchKL"] < 1e-3 < line["gradNorm"]
