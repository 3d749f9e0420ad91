"""Every family under `rljob run` on a GPU, whose expert kernels are not those of a CPU."""

import json
import os

import pytest
import torch

from tests.engines import require_vllm
from tests.models import GEMMA4_MOE, MOE_FAMILIES, RECURRENT_FAMILIES, VISION_FAMILIES, tiny_model
from tests.rig import lines
from tests.runs.helpers import Run, add_pictures, write_job

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU"),
]
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
"""The only sizes that vLLM's kernels for latent attention take."""
WIDE = {"hidden_size": 128}
"""For families in which vLLM divides it by the heads, and does not read `head_dim`."""
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
QWEN3_VL = {"rope_parameters": MROPE | {"mrope_interleaved": True}}
SIZES = {
    **{family: {"head_dim": 128} for family in RECURRENT_FAMILIES},
    **dict.fromkeys(("granitemoe", "olmoe"), WIDE),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), QWEN3_VL),
    "deepseek_v3": LATENT,
    "gemma4": GEMMA4_MOE | {"global_head_dim": 128},
    "gemma4_text": {"global_head_dim": 128},
    "gemma4_unified": {"global_head_dim": 128},
    "qwen2_5_vl": WIDE | {"rope_parameters": MROPE},
}
GRAPHS_ALONE = '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'
ENGINE = [f"-cc={GRAPHS_ALONE}", "--kv-cache-memory-bytes=100000000", "--max-num-seqs=8"]
OWN_KERNELS = ["--gdn-prefill-backend=triton", "--mm-encoder-attn-backend=TORCH_SDPA"]
"""With these, and the two settings below, vLLM needs neither FlashInfer nor CUTLASS's DSL."""


def train(tmp_path, family, share=0.02, **settings):
    require_vllm()
    sizes, environment = {"head_dim": 64} | SIZES.get(family, {}), {"TORCH_COMPILE_DISABLE": "1"}
    flags = [*ENGINE, *OWN_KERNELS]
    if family.startswith(("gemma", "glm")):
        flags.append("--attention-backend=TRITON_ATTN")
    if family.startswith("glm"):
        environment["VLLM_BATCH_INVARIANT"] = "1"
    job = write_job(
        tmp_path / "job",
        tiny_model(tmp_path / "model", family, initializer_range=0.05, **sizes),
        model={"dtype": "bfloat16", "maxLength": 256},
        dataset={"format": "Chat"},
        inference={"gpus": 1, "gpuMemoryFraction": share, "args": flags},
        trainer={"gpus": 1},
        **settings,
    )
    job = add_pictures(job) if family in VISION_FAMILIES else job
    with Run(job, tmp_path / "run", os.environ | environment) as run:
        run.ends(0)

    history = lines(run.output / "metrics.jsonl")
    assert len(history) == 3
    for line in history:
        assert line["samplerKL"] == line["mismatchKL"] < 1e-3 < line["gradNorm"]
        assert line["entropy"] > 0
        assert not line["skippedPrompts"]
    assert json.loads((run.output / "status.json").read_text())["learner"] == {"mode": "Packed"}
    return history


@pytest.mark.parametrize("experts", [True, False], ids=["experts", "linear"])
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "gemma4"])
def test_a_mixture_of_experts_trains_with_replay(tmp_path, family, experts):
    for line in train(tmp_path, family, lora={"experts": experts}, routerReplay={"enabled": True}):
        assert line["routingAgreement"] > 0.8  # by chance it is under 0.1
        assert line["routingUnrecorded"] == 0


@pytest.mark.parametrize(
    "family", [f for f in VISION_FAMILIES if f not in (*MOE_FAMILIES, "gemma4")]
)
def test_a_dense_model_trains_on_pictures(tmp_path, family):
    train(tmp_path, family)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl"])
def test_full_weights_are_swapped_and_verified(tmp_path, family):
    training, replay = {"weights": "Full", "learningRate": 0.001}, family in MOE_FAMILIES
    for line in train(tmp_path, family, training=training, routerReplay={"enabled": replay}):
        assert line.get("routingAgreement", 1) > 0.8 and line["patchBytes"]


def test_a_shared_gpu_is_split_and_both_sides_start_at_once(tmp_path):
    """It needs 40% of the GPU to be free, unlike the tests above, of which many can run at once."""
    train(tmp_path, "gemma4_unified", share=None, sharedGPU={"mode": "TimeSlicing"})
    log = (tmp_path / "run" / "logs" / "trainer.log").read_text()
    assert "The trainer gets 55% of the shared GPU" in log
