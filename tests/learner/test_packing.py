import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.core.types import Datum
from rljob.learner.model import masks
from rljob.learner.model.packing import NO_RECORD, build, plan
from rljob.models.families import PACKABLE
from tests.learner.helpers import (
    as_sampled,
    gradient_of,
    groups,
    make_spec,
    plain_logprobs,
    trained,
)

WINDOW = {"sliding_window": 6}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
QUIRKS = {
    "cohere": {"logit_scale": 0.5},
    "gemma2": WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": WINDOW,
    "granite": {"logits_scaling": 2.0},
    "llama": WINDOW,  # which this family ignores
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "olmo3": WINDOW,
    "phi3": WINDOW,
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": QWEN_WINDOW,
}


@st.composite
def sample(draw):
    """From so few tokens and experts that shared beginnings of every kind come up."""
    tokens = np.array(draw(st.lists(st.integers(0, 1), min_size=2, max_size=7)), np.int32)
    mask = np.zeros(len(tokens), bool)
    mask[list(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1)))] = True
    rows = draw(st.none() | st.lists(st.integers(0, 1), max_size=len(tokens)))
    places = np.arange(len(tokens), dtype=np.float32)
    routing = None if rows is None else np.array(rows, np.uint8).reshape(-1, 1, 1)
    return Datum(tokens, mask * (1 + places), 10 * places, -places, routing)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(sample(), min_size=1, max_size=6), st.integers(0, 20))
def test_each_trained_token_sees_exactly_its_own_past(samples, budget):
    packs = plan(samples, budget)
    assert sorted(id(b.datum) for p in packs for b in p) == sorted(map(id, samples))
    for branches in packs:
        pack = build(branches, width=24)
        assert pack.size <= budget or len(branches) == 1
        places = [(b.datum, i) for b in branches for i in np.flatnonzero(b.datum.trained)]
        for entry, (owner, position) in enumerate(places):
            source = pack.sources[entry]
            seen = [key for key in range(source + 1) if source < pack.ends[key]]
            assert pack.tokens[seen].tolist() == owner.tokens[:position].tolist()
            assert pack.positions[seen].tolist() == list(range(position))
            assert pack.targets[entry] == owner.tokens[position]
            assert pack.logprobs[entry] == -position
            assert (pack.weights[entry], pack.advantages[entry]) == (1 + position, 10 * position)
            assert branches[pack.owners[entry]].datum is owner
            if pack.routing is not None:
                record = [] if owner.routing is None else owner.routing.ravel().tolist()
                expected = (record + [NO_RECORD] * position)[:position]
                assert pack.routing[seen].ravel().tolist() == expected


def test_a_groups_prompt_is_computed_once():
    samples = groups(count=1, size=8, prompt=100)
    (branches,) = plan(samples, 1000)
    assert build(branches).size == 100 + sum(len(s.tokens) - 101 for s in samples)


@pytest.mark.parametrize("family", sorted(PACKABLE))
def test_a_sample_scores_the_same_packed_as_alone(model_of, family):
    forward = trained(make_spec(model_of(family, **QUIRKS.get(family, {})))).forward
    (branches,) = plan(groups(), forward.budget)
    with torch.no_grad():
        packed = forward.logprobs(build(branches, width=128), temperature=0.7)
        alone = [
            plain_logprobs(forward.model, b.datum.tokens, 0.7)[b.datum.trained[1:]]
            for b in branches
        ]
    torch.testing.assert_close(packed.double(), torch.cat(alone), atol=1e-4, rtol=0)


def test_a_cap_on_attention_scores_is_applied(model_of):
    capped, free = (
        trained(make_spec(model_of("gemma2", attn_logit_softcapping=cap))).forward.sequence(
            [*range(9)]
        )
        for cap in (0.5, None)
    )
    assert (capped - free).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # its convolution knows no masks
        ("gpt2", {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_other_models_are_never_packed(model_of, family, config):
    learner = trained(make_spec(model_of.__wrapped__(family, **config)))
    samples = as_sampled(learner, groups())
    assert [len(pack) for pack in plan(samples, learner.forward.budget)] == [1] * len(samples)
    gradient, metrics = gradient_of(learner, samples)
    assert metrics["mismatchKL"] < 1e-9
    assert gradient.any()


@pytest.mark.parametrize("window", [None, 50, 300])
def test_the_block_mask_shows_what_the_dense_mask_shows(window):
    (branches,) = plan(groups(count=2, size=3, prompt=400, completion=300), 4096)
    pack = build(branches, width=2560)
    ends, positions = torch.from_numpy(pack.ends), torch.from_numpy(pack.positions)
    ours = masks.block_mask(ends, positions, window)
    visible = masks.dense_mask(ends, positions, torch.float32, window)[0, 0] == 0
    tiles = visible.view(20, 128, 20, 128)

    def listed(counts, columns):
        blocks = torch.zeros(20, 20, dtype=torch.bool)
        for row in range(20):
            blocks[row, columns[0, 0, row, : counts[0, 0, row]].long()] = True
        return blocks

    full = listed(ours.full_kv_num_blocks, ours.full_kv_indices)
    partial = listed(ours.kv_num_blocks, ours.kv_indices)
    assert torch.equal(full, tiles.all(dim=(1, 3)))
    assert not (full & partial).any()
    needed = tiles.any(dim=(1, 3))
    assert not (needed & ~full & ~partial).any()
    if window is None:  # With one, a block in which a branch ends may be visited in vain.
        assert torch.equal(full | partial, needed)
