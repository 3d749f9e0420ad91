"""How an update's data is split among the ranks."""

import pytest

from rljob.learner.backlog import MISMATCH_SEQUENCES, Backlog
from rljob.learner.model.packing import plan, size_of
from tests.learner.helpers import groups, make_spec, with_advantage

BUDGET = 2048


def backlog_of(ranks):
    return Backlog(make_spec("/model", training={"microBatchTokens": BUDGET}).training, ranks)


def work(data, budget=BUDGET):
    return sum(map(size_of, plan(data, budget)))


@pytest.mark.parametrize("budget", [BUDGET, 0])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_equal_tokens_however_uneven_the_groups(ranks, budget):
    backlog, sent, rounds = backlog_of(ranks), [], []
    for seed in range(48):
        group = groups(1, size=8, prompt=100, completion=200 if seed % 4 else 10, seed=seed)
        backlog.add(group)
        sent += group
        rounds.append(backlog.take_full(budget))
    assert any(map(any, rounds)), "nothing ran until the last group had come"
    rest, trained = backlog.take_rest(budget)
    rounds.append(rest)

    taken = [datum for shares in rounds for share in shares for datum in share]
    assert sorted(map(id, taken)) == sorted(map(id, sent))
    assert trained == sum(datum.trained.sum() for datum in sent)
    # Each round takes as long as its largest share.
    longest = sum(max(work(share, budget) for share in shares) for shares in rounds)
    assert longest < 1.15 * work(sent, budget) / ranks


def test_a_group_stays_on_one_rank_when_there_are_enough_groups():
    backlog = backlog_of(3)
    backlog.add(groups(count=3, size=4, prompt=300))
    shares, _ = backlog.take_rest(BUDGET)
    assert [len({s.tokens[:300].tobytes() for s in share}) for share in shares] == [1, 1, 1]


def test_a_group_is_split_rather_than_leave_ranks_idle():
    backlog = backlog_of(2)
    backlog.add(groups(count=1, size=8, completion=100))
    assert all(len(share) >= 3 for share in backlog.take_rest(BUDGET)[0])


def test_data_without_advantage_runs_only_if_the_whole_batch_has_none():
    backlog, (datum, *others) = backlog_of(3), groups(count=5)
    idle = [with_advantage(other, 0.0) for other in others]
    backlog.add(idle)
    assert sum(map(len, backlog.take_rest(BUDGET)[0])) == MISMATCH_SEQUENCES
    backlog.add([*idle, datum])
    assert [len(share) for share in backlog.take_rest(BUDGET)[0]] == [1, 0, 0]
