import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.core.types import Datum
from rljob.learner.model.packing import NO_RECORD, build, plan, size_of
from tests.learner.helpers import (
    groups,
)


@st.composite
def datums(draw):
    """From so few tokens and experts that shared beginnings of every kind come up."""
    tokens = np.array(draw(st.lists(st.integers(0, 1), min_size=2, max_size=7)), np.int32)
    mask = np.zeros(len(tokens), bool)
    mask[list(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1)))] = True
    rows = draw(st.none() | st.lists(st.integers(0, 1), max_size=len(tokens)))
    places = np.arange(len(tokens), dtype=np.float32)
    routing = None if rows is None else np.array(rows, np.uint8).reshape(-1, 1, 1)
    return Datum(tokens, mask * (1 + places), 10 * places, -places, routing)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(datums(), min_size=1, max_size=6), st.integers(0, 20))
def test_each_trained_token_sees_exactly_its_own_past(data, budget):
    packs = plan(data, budget)
    assert sorted(id(b.datum) for p in packs for b in p) == sorted(map(id, data))
    for branches in packs:
        pack = build(branches, width=24)
        assert size_of(branches) <= budget or len(branches) == 1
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
    data = groups(count=1, size=8, prompt=100)
    (branches,) = plan(data, 1000)
    assert size_of(branches) == 100 + sum(len(s.tokens) - 101 for s in data)
