"""The ledger of a mix, through random skips and resumes."""

import itertools
import json
import random
from collections import Counter, deque
from fractions import Fraction

import pytest

from rljob.coordinator.prompts.curriculum import Observation
from rljob.coordinator.prompts.ledger import Ledger
from rljob.coordinator.prompts.mix import Mix
from rljob.store.checkpoints import LedgerState


def mix_of(sizes, weights):
    ends = itertools.accumulate(sizes.values())
    rows = {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}
    return Mix(rows, weights)


def deal(ledger, count):
    draws = []
    for _ in range(count):
        draws.append(ledger.draw())
        ledger.place(draws[-1])
    return draws


@pytest.mark.parametrize("seed", range(40))
def test_shares_hold_and_each_row_has_one_outcome_in_each_epoch(seed):
    rng = random.Random(seed)
    names = [f"set{number}" for number in range(rng.choice([1, 2, 3, 5, 16]))]
    sizes = {name: rng.randint(1, 9) for name in names}
    weights = {name: rng.choice([1, 1, 3, 0.1, 0.25, 7.3, 40]) for name in names}
    mix, saved = mix_of(sizes, weights), LedgerState().model_dump_json()
    history, kept = [], 0
    for _ in range(6):
        ledger = Ledger(mix, seed, LedgerState.model_validate_json(saved))
        del history[kept:]
        opened = deque()
        for _ in range(rng.randint(1, 25)):
            while len(opened) < 3:
                opened.append((deal(ledger, rng.randint(1, 7)), []))
            for _ in range(rng.randint(0, 4)):  # in any open batch, as rewards arrive in any order
                placed, skipped = rng.choice(opened)
                skipped.append(placed.pop(rng.randrange(len(placed))))
                placed.append(ledger.draw(replacing=skipped[-1]))
            history.append(opened.popleft())
            ledger.settle(*history[-1])
            if rng.random() < 0.3:
                saved, kept = ledger.state().model_dump_json(), len(history)
    while opened:
        history.append(opened.popleft())
        ledger.settle(*history[-1])

    counts, exact = Counter(), {name: Fraction(str(weight)) for name, weight in weights.items()}
    for trained, _ in history:
        counts.update(draw.dataset for draw in trained)
        for name in names:
            assert abs(counts[name] - counts.total() * exact[name] / sum(exact.values())) < 1
    draws = [draw for trained, skipped in history for draw in trained + skipped]
    assert len({(draw.dataset, draw.epoch, draw.row) for draw in draws}) == len(draws)
    for name, state in ledger.state().mix.items():
        own = [draw for draw in draws if draw.dataset == name]
        assert sorted([*(draw.index for draw in own), *state.unsettled]) == list(range(state.drawn))
        assert all(draw.row < sizes[name] for draw in own)
        assert all(ledger.task_row(draw) - draw.row == mix.rows[name].start for draw in own)


def test_only_the_ratio_counts_and_not_the_order_or_scale_of_the_weights():
    one = mix_of({"a": 5, "b": 3, "c": 2}, {"a": 3, "b": 1, "c": 1})
    same = mix_of({"c": 2, "b": 3, "a": 5}, {"c": 0.1, "b": 0.1, "a": 0.3})
    other = mix_of({"a": 5, "b": 3, "c": 2}, {"a": 2, "b": 1, "c": 1})
    assert deal(Ledger(one, 0, LedgerState()), 50) == deal(Ledger(same, 0, LedgerState()), 50)
    assert one.fingerprint("rows") == same.fingerprint("rows") != other.fingerprint("rows")
    assert one.fingerprint("rows") != one.fingerprint("other rows")


def test_datasets_of_one_size_are_shuffled_differently():
    draws = deal(Ledger(mix_of({"a": 20, "b": 20}, {"a": 1, "b": 1}), 0, LedgerState()), 40)
    a, b = ([draw.row for draw in draws if draw.dataset == name] for name in "ab")
    assert a != b and sorted(a) == sorted(b) == list(range(20))


def test_a_row_is_solved_by_the_best_reward_of_its_own_dataset():
    mix = mix_of({"small": 2, "large": 2}, {"small": 1, "large": 1})
    ledger = Ledger(mix, 0, LedgerState(), adaptive=True)
    _, large, solved, small = sorted(deal(ledger, 4))
    ledger.observe(
        {
            large: Observation(True, (0.0, 100.0)),
            small: Observation(True, (0.0, 1.0)),
            solved: Observation(False, (1.0, 1.0)),
        }
    )
    state = LedgerState.model_validate_json(ledger.state().model_dump_json())
    resumed = Ledger(mix, 0, state, adaptive=True)
    draws = [resumed.draw(replacing=solved) for _ in range(2 * 16)]
    assert Counter(d.row for d in draws if not resumed.rests(d)) == {solved.row: 1, small.row: 16}


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_job_without_a_training_set_has_a_ledger(adaptive):
    stored = Ledger(0, 0, LedgerState(), adaptive=adaptive).state().model_dump_json()
    again = Ledger(0, 0, LedgerState.model_validate_json(stored), adaptive=adaptive)
    assert json.loads(again.state().model_dump_json())["drawn"] == 0
