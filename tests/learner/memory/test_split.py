"""How a shared GPU is split, for real models' shapes."""

import pytest
from transformers import AutoConfig

from rljob.api.engine import USABLE_FRACTION
from rljob.learner.memory.split import EFFICIENT_TOKENS, split_gpu
from tests.learner.helpers import make_spec
from tests.learner.memory.test_estimate import GIB, QWEN3_8B, estimate

LARGE = QWEN3_8B | {"model_type": "qwen3"}
SMALL = LARGE | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
RECURRENT = SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 32}


@pytest.fixture
def spec_of(tmp_path):
    def spec_of(shape, *, max_length=4096, **sections):
        AutoConfig.for_model(**shape).save_pretrained(tmp_path)
        shared = {"gpus": 1, "sharedGPU": {"mode": "DRA"}, "dtype": "bfloat16"}
        return make_spec(tmp_path, max_length=max_length, **shared, **sections)

    return spec_of


def split(spec, gib=80):
    """The bytes of the trainer and of each cache, and all that vLLM is told."""
    found = split_gpu(spec, None, gib * GIB)
    return found.trainer * gib * GIB, found.options["kv-cache-memory-bytes"], found.options


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_caches_get_what_efficient_micro_batches_leave(spec_of, replicas):
    spec = spec_of(SMALL, inference={"replicas": replicas})
    trainer, cache, options = split(spec)
    needs, replica = estimate(spec).trainer(EFFICIENT_TOKENS), estimate(spec).replica()
    assert trainer == pytest.approx(needs.weights + needs.trained + needs.activations + 2 * GIB)
    assert 60 * GIB < trainer + replicas * (replica.weights + cache) < 72 * GIB
    assert len(options) == 1


def test_full_weights_leave_the_cache_less_and_vllm_room_to_reload(spec_of):
    spec = spec_of(SMALL, training={"weights": "Full"})
    trainer, cache, _ = split(spec)
    found = estimate(spec)
    needs, replica = found.trainer(EFFICIENT_TOKENS), found.replica()
    assert trainer == pytest.approx(10 * replica.weights + needs.activations + 2 * GIB)
    engine = replica.weights + 2 * 151936 * 1024 + found.engine_working_memory(1024, 8192)
    assert trainer + engine + cache == pytest.approx(USABLE_FRACTION * 80 * GIB)
    assert cache < split(spec_of(SMALL))[1]


def test_the_cache_gets_no_more_than_all_samples_in_flight_can_fill(spec_of):
    rollout = {"promptsPerStep": 32, "samplesPerPrompt": 8, "maxTokens": 256}
    spec = spec_of(SMALL, max_length=512, rollout=rollout)
    assert split(spec)[1] == 3 * 256 * estimate(spec).replica().sample


def test_a_trainer_that_recomputes_leaves_more_but_keeps_a_margin(spec_of):
    plain, least, _ = split(spec_of(LARGE), 96)
    assert plain == pytest.approx(0.55 * 96 * GIB)
    spec = spec_of(LARGE, training={"gradientCheckpointing": True})
    trainer, cache, _ = split(spec, 96)
    needs = estimate(spec).trainer(EFFICIENT_TOKENS)
    assert cache > 2 * least
    assert trainer > needs.weights + needs.trained + 2 * needs.recomputed


def test_a_cache_of_the_users_own_size_is_counted_for_each_replica(spec_of):
    def trainer(size):
        args = ["--kv-cache-memory-bytes", size]
        return split(spec_of(SMALL, inference={"replicas": 2, "args": args}))[0]

    assert trainer("15G") - trainer("20G") == pytest.approx(10 * GIB)
    assert trainer("1G") == pytest.approx(0.55 * 80 * GIB)


def test_more_sequences_at_once_take_from_the_cache(spec_of):
    _, usual, _ = split(spec_of(SMALL), 48)
    _, many, _ = split(spec_of(SMALL, inference={"args": ["--max-num-seqs=1024"]}), 48)
    assert many < usual - 2 * GIB


def test_a_recurrent_model_runs_no_more_sequences_than_it_can_keep_the_state_of(spec_of):
    _, cache, options = split(spec_of(RECURRENT, rollout={"promptsPerStep": 2}))
    state = 24 * 32 * 128 * 128 * 4  # layers, heads, and a square of float32 for each
    assert options["max-num-seqs"] == cache // state < 1024


@pytest.mark.parametrize(
    ("shape", "gib", "inference"),
    [
        (SMALL, 80, {"gpuMemoryFraction": 0.2}),
        (SMALL, 80, {"args": ["--gpu_memory_utilization=0.2"]}),
        (SMALL, 80, {"args": ["--kv-cache-memory-bytes=75G"]}),
        (LARGE, 40, {}),
        (LARGE, 60, {}),
        ({"model_type": "mamba"}, 80, {}),
    ],
)
def test_vllm_measures_for_itself_if_its_share_is_given_tight_or_unknown(
    spec_of, shape, gib, inference
):
    assert split_gpu(spec_of(shape, inference=inference), None, gib * GIB) is None
