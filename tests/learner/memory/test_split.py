"""How a shared GPU is split, for real models' shapes."""

import pytest
from transformers import AutoConfig

from rljob.api.engine import SHARED_FRACTION, USABLE_FRACTION
from rljob.learner.memory.split import EFFICIENT_TOKENS, split_gpu
from rljob.models.support import engine_options
from tests.learner.helpers import make_spec
from tests.learner.memory.test_estimate import GIB, QWEN3_8B, estimate

SMALL = QWEN3_8B | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}


@pytest.fixture
def split(tmp_path):
    def split(shape, gib, *, max_length=4096, **sections):
        AutoConfig.for_model("qwen3", **shape).save_pretrained(tmp_path)
        shared = {"gpus": 1, "sharedGPU": {"mode": "DRA"}, "dtype": "bfloat16"}
        spec = make_spec(tmp_path, max_length=max_length, **shared, **sections)
        needs = estimate(spec)
        return split_gpu(spec, needs, gib * GIB), needs, spec

    return split


def test_the_cache_gets_what_efficient_micro_batches_leave(split):
    found, needs, _ = split(SMALL, 80)
    trainer = needs.trainer(EFFICIENT_TOKENS)
    wanted = trainer.weights + trainer.adapter + trainer.activations
    assert found.trainer * 80 * GIB == pytest.approx(wanted)
    assert found.trainer + found.engines / (80 * GIB) == pytest.approx(USABLE_FRACTION)
    assert found.cache(1) > 50 * GIB


def test_the_cache_gets_no_more_than_all_samples_in_flight_can_fill(split):
    rollout = {"promptsPerStep": 32, "samplesPerPrompt": 8, "maxTokens": 256}
    found, needs, _ = split(SMALL, 80, max_length=512, rollout=rollout)
    assert found.cache(1) == 3 * 256 * needs.replica().sample


def test_a_trainer_that_recomputes_leaves_more(split):
    plain, _, _ = split(QWEN3_8B, 80)
    thrifty, _, _ = split(QWEN3_8B, 80, training={"gradientCheckpointing": True})
    assert plain.engines == SHARED_FRACTION * 80 * GIB
    assert thrifty.cache(1) > 2 * plain.cache(1) > 0


def test_a_cache_of_the_users_own_size_is_counted_for_each_replica(split):
    inference = {"replicas": 2, "args": ["--kv-cache-memory-bytes", "20G"]}
    found, _, _ = split(SMALL, 80, inference=inference)
    assert found.cache(2) == 20 * GIB


def test_more_sequences_at_once_take_from_the_cache(split):
    usual, _, _ = split(SMALL, 24)
    many, _, _ = split(SMALL, 24, inference={"args": ["--max-num-seqs=1024"]})
    assert many.cache(1) < usual.cache(1) - 2 * GIB


@pytest.mark.parametrize(
    ("shape", "gib", "inference"),
    [
        (SMALL, 80, {"gpuMemoryFraction": 0.2}),
        (SMALL, 80, {"args": ["--gpu_memory_utilization=0.2"]}),
        (SMALL, 80, {"args": ["--kv-cache-memory-bytes=75G"]}),
        (QWEN3_8B, 40, {}),
    ],
)
def test_vllm_measures_for_itself_if_its_share_is_given_or_tight(split, shape, gib, inference):
    assert split(shape, gib, inference=inference)[0] is None


def test_the_cache_follows_later_edits(split):
    found, _, _ = split(SMALL, 80)

    def cache(**inference):
        spec = split(SMALL, 80, inference=inference)[2]
        return engine_options(spec, {"model_type": "qwen3"}, found).get("kv-cache-memory-bytes")

    assert 2 * (cache(replicas=2) + found.fixed) == pytest.approx(cache() + found.fixed)
    assert cache(gpuMemoryFraction=0.2) is cache(replicas=20) is None
