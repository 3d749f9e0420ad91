"""Real rank processes over gloo, against one learner on its own."""

import hashlib
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from rljob.api.errors import JobError
from rljob.learner.compile_cache import local as compile_cache
from rljob.learner.distributed.group import RankLost
from rljob.learner.weights.export import Export
from tests.learner.distributed.ranks import Ranks, assert_same_updates, batches, run
from tests.learner.helpers import (
    as_demonstration,
    assert_same,
    groups,
    make_spec,
    soak,
    with_advantage,
    with_random_routing,
)
from tests.models import tiny_model
from tests.quantized import quantize

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
TRAINING = {"microBatchTokens": 48, "maxGradNorm": 0.5}
ATTENTION = {"targetModules": ["k_proj", "o_proj"]}
REPLAY = {"routerReplay": {"enabled": True}, "lora": ATTENTION}


def read(weights):
    (file,) = weights.files
    content = file.path.read_bytes()
    assert (file.digest, file.size) == (hashlib.sha256(content).hexdigest(), len(content))
    return Export(weights.config, content, weights.probe)


def export(learner, check):
    with tempfile.TemporaryDirectory() as folder:
        return read(learner.export(Path(folder), check))


def verification(learner):
    with tempfile.TemporaryDirectory() as folder:
        base, adapters, picture, *_ = learner.verification(Path(folder))
        return base, list(map(read, adapters)), picture


def flat(weights):
    tensors = safetensors.torch.load(weights)
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


CASES = {
    "dense": ("qwen3", {}, {}),
    "tied, KL, GSPO": (
        "llama",
        {"tie_word_embeddings": True},
        {"training": TRAINING | {"loss": {"name": "GSPO", "klCoefficient": 0.5}}},
    ),
    "replay": ("qwen3_moe", {}, REPLAY),
    "replay, experts": ("qwen3_moe", {}, REPLAY | {"lora": ATTENTION | {"experts": True}}),
    "never packed": ("gpt2", {}, {}),
}


LAYOUTS = [(1, True), (2, False), (2, True), (3, False), (3, True)]
"""A number of ranks, and whether they are sharded. Three cut most matrices unevenly."""
QUICK = {
    "dense": [(1, True), (3, False), (3, True)],
    "tied, KL, GSPO": [(3, True)],
    "replay": [(3, False)],
    "replay, experts": [(3, True)],
    "never packed": [(3, True)],
}


@pytest.mark.parametrize("every", [False, soak(True)])
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_ranks_gives_the_same_adapter(begin, model_of, case, every):
    family, config, settings = CASES[case]
    spec = make_spec(model_of(family, **config), **{"training": TRAINING} | settings)
    steps = batches(routed=spec.router_replay.enabled)

    def outcome(*layout):
        learner = begin(spec, *layout)
        before = flat(export(learner, None).weights)
        updates = run(learner, spec, steps)
        last = export(learner, list(range(40)))
        return updates, flat(last.weights) - before, last.probe

    expected, expected_move, expected_probe = outcome()
    assert ("routingAgreement" in expected[0].metrics) == spec.router_replay.enabled
    for layout in LAYOUTS if every else QUICK[case]:
        updates, move, probe = outcome(*layout)
        assert_same_updates(updates, expected)
        assert_same(move, expected_move, 1e-3)
        assert probe.logprobs == pytest.approx(expected_probe.logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3_moe", "fp8-block"), soak("qwen3_moe", "ct-w4a16"), soak("gpt_oss", "mxfp4")],
)
def test_a_quantised_model_is_sharded_as_its_plain_weights(begin, tmp_path, family, form):
    model, settings = tiny_model(tmp_path / "model", family), {"lora": {"experts": True}}
    plain = make_spec(quantize(model, form), training=TRAINING, **settings)
    spec = make_spec(model, training=TRAINING, **settings)
    expected = run(begin(plain), plain, batches()[:2])
    assert_same_updates(run(begin(spec, 3, sharded=True), spec, batches()[:2]), expected)


def test_ranks_on_another_disk_get_the_drivers_compilation_cache(dense, tmp_path, monkeypatch):
    class Elsewhere(Ranks):
        def launch(self, *args):
            with monkeypatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", str(tmp_path / "worker"))
                super().launch(*args)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "leader"))
    (kernel := compile_cache.folder() / "triton/key/kernel.cubin").parent.mkdir(parents=True)
    kernel.write_bytes(b"code")
    ranks = Elsewhere()
    try:
        ranks.driver.start(make_spec(dense, trainer={"gpus": 0, "replicas": 2}), None, None)
    finally:
        ranks.kill()
    assert (tmp_path / "worker" / kernel.relative_to(tmp_path / "leader")).read_bytes() == b"code"


def test_verification_gives_the_probes_of_one_rank(begin, model_of):
    lora = {"targetModules": ["k_proj"], "experts": True}
    spec = make_spec(model_of("qwen3_moe"), dtype="bfloat16", lora=lora)
    expected = verification(begin(spec))
    for sharded in (False, True):
        assert verification(begin(spec, 3, sharded)) == expected


@pytest.mark.parametrize("sharded", [False, soak(True)])
def test_one_ranks_nan_drops_the_update_on_all(begin, dense, sharded):
    spec, data = make_spec(dense, training=TRAINING), groups(count=6)
    data[-1] = with_advantage(data[-1], np.nan)
    steps = [[groups(seed=1)], [data], [groups(count=6, seed=2)]]
    updates = run(begin(spec, 3, sharded), spec, steps)
    assert [update.applied for update in updates] == [True, False, True]
    assert_same_updates(updates, run(begin(spec), spec, steps))


@pytest.mark.parametrize("first", [3, soak(2)])
def test_a_checkpoint_resumes_on_another_number_of_ranks(begin, dense, tmp_path, first):
    spec = make_spec(dense, training=TRAINING)
    steps = [[groups(count=4, seed=seed)] for seed in range(8)]
    steady, checkpoint, updates = begin(spec), None, []
    expected = run(steady, spec, steps)
    for turn, layout in enumerate([(first, False), (3, True), (1, False), (3, False)]):
        learner = begin(spec, *layout, checkpoint=checkpoint)
        updates += run(learner, spec, steps[2 * turn :][:2], first=2 * turn + 1)
        learner.save(checkpoint := tmp_path / str(turn))
    assert_same_updates(updates, expected)
    assert_same(flat(export(learner, None).weights), flat(export(steady, None).weights), 1e-3)


def test_init_from_reaches_every_rank(begin, dense, tmp_path):
    spec, steps = make_spec(dense, training=TRAINING), [[groups(count=4)]]
    run(source := begin(spec), spec, steps)
    source.save(tmp_path)
    spec = make_spec(dense, training=TRAINING, lora={"initFrom": str(tmp_path / "adapter")})
    assert_same_updates(run(begin(spec, 3), spec, steps), run(begin(spec), spec, steps))


def growth_of(processes, work, *args):
    """The peak of their memory, less the mapped files, which all share and the kernel can drop."""

    def private():
        return np.array([(memory := p.memory_info()).rss - memory.shared for p in processes])

    before = peak = private()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(work, *args)
        while not running.done():
            peak = np.maximum(peak, private())
            time.sleep(0.005)
    running.result()
    return peak - before


def test_sharded_loading_never_holds_a_whole_copy(begin, pool, dense, model_of):
    """Experts are merged as they load, so they cannot just stay in the mapped file."""
    shape = {"num_hidden_layers": 24, "hidden_size": 256, "moe_intermediate_size": 512}
    model = model_of("qwen3_moe", **shape)
    size = (model / "model.safetensors").stat().st_size
    begin(make_spec(dense), 3)
    spec = make_spec(model, lora=ATTENTION)
    growth = {s: growth_of(pool[3].processes, begin, spec, 3, s) / size for s in (True, False)}
    shutil.rmtree(model)
    print(f"Growth of private memory, as a share of {size} bytes, by sharding: {growth}")
    assert growth[True].max() < 0.6 < growth[False].min()


def test_resuming_gives_the_other_ranks_no_copy_of_the_files(begin, pool, model_of, tmp_path):
    """A pod with many ranks would train well, and then be out of memory at every restart."""
    spec = make_spec(model_of("qwen3", intermediate_size=6144), lora={"rank": 256})
    run(source := begin(spec), spec, [[groups(1, 1)]])
    source.save(tmp_path)
    begin(make_spec(model_of("qwen3")), 3)
    growth = growth_of(pool[3].processes[1:], begin, spec, 3, False, tmp_path)
    # A rank keeps 20 bytes a weight. The files are 12.
    assert growth.max() < 28 * len(source.weights.master)


def test_a_job_error_and_then_a_death_reach_past_ranks_that_wait_in_a_collective(
    begin, pool, model_of, tmp_path
):
    """This comes last, as it uses up the group."""
    spec = make_spec(model_of("qwen3_moe"), **REPLAY)
    driver = begin(spec, 3, sharded=True)
    run(driver, spec, batches(routed=True)[:1])
    driver.save(tmp_path / "before")
    ranks = pool.pop(3)
    try:
        long, short = with_random_routing(groups(1, 1, prompt=30) + groups(1, 1), layers=3)
        with pytest.raises(JobError, match=r"rank 1 of 3: The routing .* is all zeros") as raised:
            run(driver, spec, [[[long, replace(short, routing=short.routing * 0)]]])
        assert raised.value.reason == "BadRouting"

        driver.save(tmp_path / "after")
        for path in ("adapter/adapter_model.safetensors", "optimizer.safetensors"):
            before, after = (Path(tmp_path, when, path) for when in ("before", "after"))
            assert before.read_bytes() == after.read_bytes()

        ranks.processes[1].kill()
        with pytest.raises(RankLost, match="rank 1 of 3 was lost: killed by SIGKILL") as raised:
            driver.save(tmp_path / "never")
        assert ranks.losses.get(timeout=60) is raised.value
        ranks.wait_until_gone()
    finally:
        ranks.kill()


OWN_GRPO = """
    def loss(log_p, log_q, advantages, clip):
        ratio = (log_p - log_q).exp()
        return -torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
"""


def change_after(learner, spec, steps):
    before = flat(export(learner, None).weights)
    updates = run(learner, spec, steps)
    return updates, flat(export(learner, None).weights) - before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_users_copy_of_a_loss_gives_the_built_ins_adapter(begin, dense, code_with, ranks):
    built_in = make_spec(dense, training=TRAINING | {"loss": {"name": "GRPO"}})
    loss = {"function": "algo:loss", "args": {"clip": 0.2}}
    own = make_spec(dense, training=TRAINING | {"loss": loss})
    expected, adapter = change_after(begin(built_in), built_in, batches())
    updates, found = change_after(begin(own, ranks, code=code_with(OWN_GRPO)), own, batches())
    assert 0 < expected[0].metrics["clippedFraction"] < 1
    for name in ("loss", "gradNorm"):
        theirs = [update.metrics[name] for update in expected]
        assert [update.metrics[name] for update in updates] == pytest.approx(theirs, abs=1e-5)
    assert_same(found, adapter, 1e-3)


@pytest.mark.parametrize("sharded", [False, True])
def test_any_number_of_ranks_learns_the_same_from_demonstrations(begin, dense, sharded):
    """With a KL term, a step of RL makes two passes, and a rank without data must make only one."""
    spec = make_spec(dense, training=TRAINING | {"loss": {"klCoefficient": 0.5}})
    steps = [[[*map(as_demonstration, call)] for call in calls] for calls in batches()]
    expected, adapter = change_after(begin(spec), spec, steps)
    updates, found = change_after(begin(spec, 3, sharded), spec, steps)
    assert_same_updates(updates, expected)
    assert_same(found, adapter, 1e-3)
