"""How samples are dealt to ranks."""

import pytest

from rljob.learner.backlog import MISMATCH_SAMPLES, Backlog
from rljob.learner.model.packing import plan, size_of
from tests.learner.helpers import groups, make_spec, with_advantage

BUDGET = 2048


def backlog_of(ranks):
    return Backlog(make_spec("/model", training={"microBatchTokens": BUDGET}).training, ranks)


def work(samples, budget=BUDGET):
    return sum(map(size_of, plan(samples, budget)))


@pytest.mark.parametrize("budget", [BUDGET, 0])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_equal_tokens_however_uneven_the_groups(ranks, budget):
    backlog, sent, deals = backlog_of(ranks), [], []
    for seed in range(48):
        group = groups(1, size=8, prompt=100, completion=200 if seed % 4 else 10, seed=seed)
        backlog.add(group)
        sent += group
        deals.append(backlog.deal_full(budget))
    assert any(map(any, deals)), "nothing ran until the last group had come"
    rest, trained = backlog.deal_rest(budget)
    deals.append(rest)

    dealt = [sample for shares in deals for share in shares for sample in share]
    assert sorted(map(id, dealt)) == sorted(map(id, sent))
    assert trained == sum(sample.trained.sum() for sample in sent)
    # Each deal takes as long as its largest share.
    longest = sum(max(work(share, budget) for share in shares) for shares in deals)
    assert longest < 1.15 * work(sent, budget) / ranks


def test_a_group_stays_on_one_rank_when_there_are_enough_groups():
    backlog = backlog_of(3)
    backlog.add(groups(count=3, size=4, prompt=300))
    shares, _ = backlog.deal_rest(BUDGET)
    assert [len({s.tokens[:300].tobytes() for s in share}) for share in shares] == [1, 1, 1]


def test_a_group_is_split_rather_than_leave_ranks_idle():
    backlog = backlog_of(2)
    backlog.add(groups(count=1, size=8, completion=100))
    assert all(len(share) >= 3 for share in backlog.deal_rest(BUDGET)[0])


def test_witnesses_are_chosen_for_the_whole_batch():
    backlog, (sample, *others) = backlog_of(3), groups(count=5)
    idle = [with_advantage(other, 0.0) for other in others]
    backlog.add(idle)
    assert sum(map(len, backlog.deal_rest(BUDGET)[0])) == MISMATCH_SAMPLES
    backlog.add([*idle, sample])
    assert [len(share) for share in backlog.deal_rest(BUDGET)[0]] == [1, 0, 0]
