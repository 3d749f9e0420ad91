"""Full weights, sharded over real rank processes, against one learner on its own."""

import pytest
import torch

from rljob.learner.distributed.rank import Rank
from tests.learner.distributed.ranks import assert_same_updates, batches, run
from tests.learner.helpers import (
    as_demonstration,
    assert_same,
    full_spec,
    groups,
    saved,
    soak,
    tensors_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
TRAINING = {"microBatchTokens": 48, "maxGradNorm": 0.5}
KL = {"loss": {"klCoefficient": 0.5, "entropyCoefficient": 0.1}}
CASES = {
    "untied": ("qwen3", {"tie_word_embeddings": False}, {}),
    "tied, KL": ("llama", {"tie_word_embeddings": True}, {"training": TRAINING | KL}),
    "replay": ("qwen3_moe", {}, {"routerReplay": {"enabled": True}}),
    "never packed": ("gpt2", {}, {}),
    "recurrent": ("qwen3_5", {}, {}),
    "shared keys": ("gemma4", {}, {}),
}


def exported(learner, folder):
    return tensors_of(file.path for file in learner.export(folder, None).files)


def first_moments(learner, folder):
    """These follow the gradients, whose errors Adam's step would hide or blow up."""
    stored = tensors_of(saved(learner, folder).glob("training/*"))
    return {name: tensor for name, tensor in stored.items() if name.startswith("exp_avg/")}


def assert_each_close(found, expected):
    assert found.keys() == expected.keys()
    scale = max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm() + 1e-5 * scale, name


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        *((case, 2) for case in ("untied", "tied, KL", "replay")),
        *(soak(case, ranks) for case in CASES for ranks in (1, 3)),
    ],
)
def test_any_number_of_ranks_gives_every_parameter_the_same_gradient(
    begin, model_of, tmp_path, case, ranks
):
    family, config, settings = CASES[case]
    spec = full_spec(model_of(family, **config), **{"training": TRAINING} | settings)
    steps = batches(routed=spec.router_replay.enabled)
    steps.append([[*map(as_demonstration, groups(1, 1))]])
    alone, sharded = begin(spec), begin(spec, ranks, sharded=ranks == 1)
    assert_same_updates(run(sharded, spec, steps), run(alone, spec, steps))
    expected = first_moments(alone, tmp_path / "alone")
    assert_each_close(first_moments(sharded, tmp_path / "sharded"), expected)
    ours, theirs = (one.export(tmp_path, [*range(40)]).probe for one in (sharded, alone))
    assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize("layouts", [(2, 1, 2), soak((3, 2, 1))])
def test_a_checkpoint_resumes_on_another_number_of_ranks(begin, dense, tmp_path, layouts):
    spec = full_spec(dense, training=TRAINING | KL)
    steps = [[groups(count=4, seed=seed)] for seed in range(6)]
    steady, checkpoint, digests, updates = begin(spec), None, None, []
    before, expected = exported(steady, tmp_path), run(steady, spec, steps)
    for turn, ranks in enumerate(layouts):
        learner = begin(spec, ranks, checkpoint=checkpoint)
        assert digests in (None, [file.digest for file in learner.export(tmp_path, None).files])
        updates += run(learner, spec, steps[2 * turn :][:2], first=2 * turn + 1)
        checkpoint = saved(learner, tmp_path / str(turn))
        digests = [file.digest for file in learner.export(tmp_path, None).files]
    assert_same_updates(updates, expected)
    result = tensors_of(checkpoint.glob("model/*.safetensors"))
    torch.testing.assert_close(result, exported(learner, tmp_path), rtol=0, atol=0)
    moves = (
        torch.cat([(after[name] - before[name]).flatten() for name in before])
        for after in (result, exported(steady, tmp_path))
    )
    assert_same(*moves, 1e-2)


def test_any_rank_can_be_the_one_with_the_disk(begin, pool, dense, tmp_path, monkeypatch):
    spec, steps = full_spec(dense, dtype="bfloat16", training=TRAINING), [[groups(count=4)]]
    run(source := begin(spec, 2), spec, steps)
    expected, ranks = exported(source, tmp_path), source._group
    checkpoint, call = saved(source, tmp_path / "first"), ranks.all
    monkeypatch.setattr(
        ranks, "all", lambda how, *args: [False, True] if how is Rank.sees else call(how, *args)
    )
    learner = begin(spec, 2, checkpoint=checkpoint)
    probes = learner.verification(tmp_path)
    assert probes.model.files and len(probes.without) > 10
    torch.testing.assert_close(exported(learner, tmp_path), expected, rtol=0, atol=0)
    again = tensors_of(saved(learner, tmp_path / "second").glob("training/*"))
    torch.testing.assert_close(again, tensors_of(checkpoint.glob("training/*")), rtol=0, atol=0)
