"""Which quantised checkpoints a job accepts, and what vLLM is told of them."""

import pytest

from rljob.api.errors import JobError
from rljob.models import support
from tests.learner.helpers import make_spec
from tests.quantized import FORMATS, compressed

INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
FP4 = {"type": "float", "num_bits": 4}
FP8, W4A16 = FORMATS["fp8-block"][0], FORMATS["ct-w4a16"][0]
REFUSED = {
    "awq": {"quant_method": "awq"},
    "gptq": {"quant_method": "gptq"},
    "bitsandbytes": {"load_in_4bit": True},
    "modelopt": {"quant_algo": "NVFP4"},
    "fbgemm_fp8": {"quant_method": "fbgemm_fp8"},
    "INT8 activations (W8A8)": compressed("int-quantized", INT8, **INT8),
    "FP4 activations (W4A4)": compressed("nvfp4-pack-quantized", FP4, **FP4),
    "FP8 activations (W4A8)": compressed("pack-quantized", {"type": "float"}, num_bits=4),
    "the format marlin-24": W4A16 | {"format": "marlin-24"},
    "actorder": compressed("pack-quantized", num_bits=4, actorder="group"),
    "KV cache": W4A16 | {"kv_cache_scheme": {"type": "float", "num_bits": 8}},
    "transforms": W4A16 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "sparsity": W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "no weights": {"quant_method": "compressed-tensors"},
    "blocks of [64, 64]": FP8 | {"weight_block_size": [64, 64]},
    "mxfp4 experts": FP8 | {"store_dtype": "mxfp4"},
}


def job(gpus=1, dtype="bfloat16", **sections):
    return make_spec("/model", dtype=dtype, inference={"gpus": gpus}, **sections)


def model(settings, family="qwen3", **config):
    return {"model_type": family, "quantization_config": settings} | config


def refusal(spec, config):
    with pytest.raises(JobError) as raised:
        support.check(spec, config)
    assert raised.value.reason == "InvalidModel"
    return raised.value.message


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_format_is_refused_by_name(name):
    wrapped = {"model_type": "qwen3_vl", "text_config": model(REFUSED[name])}
    for config in (model(REFUSED[name]), wrapped):
        cause, remedy = refusal(job(), config).split(". Use ")
        assert name in cause and "bfloat16" in remedy


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_that_trains_may_be_sharded_and_runs_weight_only(form):
    config = model(FORMATS[form][0])
    support.check(job(trainer={"shardModel": True}), config)
    marlin = {"linear-backend": "marlin", "moe-backend": "marlin"}
    assert support.engine_options(job(), config) == marlin
    assert support.engine_options(job(gpus=0), config) == {}


def test_float32_is_refused_where_vllm_has_no_kernel_for_it():
    assert "model.dtype" in refusal(job(0, "float32"), model(FP8))
    assert "model.dtype" in refusal(job(1, "float32"), model(W4A16))
    support.check(job(0, "float32"), model(W4A16))


def test_a_replica_may_not_cut_through_the_experts_blocks():
    config = model(FP8, "qwen3_moe", moe_intermediate_size=768)
    assert "one of 1, 2, 3, 6," in refusal(job(gpus=4), config)
    support.check(job(gpus=2), config)
    support.check(job(gpus=4), config | {"quantization_config": W4A16})


def test_fp8_experts_of_compressed_tensors_must_declare_fp8_activations():
    settings = compressed("float-quantized", type="float", num_bits=8, strategy="channel")
    assert "experts" in refusal(job(), model(settings, "qwen3_moe"))
    support.check(job(), model(settings))
    support.check(job(), model(settings | {"ignore": ["re:.*experts.*"]}, "qwen3_moe"))
    support.check(job(), model(FORMATS["ct-fp8-dynamic"][0], "qwen3_moe"))


def test_other_weights_are_left_to_vllms_choice_of_kernel():
    for settings in (None, compressed("pack-quantized", num_bits=3, group_size=128)):
        assert support.engine_options(job(), model(settings)) == {}
