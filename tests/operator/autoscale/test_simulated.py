"""The autoscaler over whole simulated runs: see `benchmarks.autoscale`."""

import itertools

import pytest

from benchmarks.autoscale import WORKLOADS, Workload, autoscaled, best_fixed, fixed


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


SEEDS = [0, *map(soak, range(1, 5))]


def reversals(history):
    grew = [after > before for before, after in itertools.pairwise(history)]
    return sum(one != other for one, other in itertools.pairwise(grew))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["longer", soak("longer-both"), soak("jump")])
def test_fourfold_work_takes_little_more_time_and_far_fewer_gpu_hours(name, seed):
    ours, most = autoscaled(WORKLOADS[name], seed), fixed(WORKLOADS[name], seed)
    assert ours.now <= 1.1 * most.now
    assert ours.gpu_seconds <= 0.8 * most.gpu_seconds
    assert not reversals(ours.history)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "most"), [("steady", 0), ("noisy", 0), soak("waves", 4), soak("slow-rewards", 1)]
)
def test_it_does_not_flap(name, most, seed):
    assert reversals(autoscaled(WORKLOADS[name], seed).history) <= most


def test_the_best_fixed_number_is_the_fewest_that_is_nearly_as_fast():
    workload = WORKLOADS["longer"]._replace(steps=20)
    most = fixed(workload, 0)
    best = best_fixed(most)
    assert best.now <= 1.1 * most.now < fixed(workload, 0, best.history[0] - 1).now


def test_a_long_tail_gets_no_replicas():
    assert autoscaled(WORKLOADS["long-tail"]._replace(steps=100), 0).history == [1]


@pytest.mark.parametrize("seed", SEEDS)
def test_replicas_that_did_not_help_are_given_back_for_good(seed):
    first, tried, last = autoscaled(WORKLOADS["mistimed"]._replace(steps=200), seed).history
    assert first == last < tried


def test_work_that_grew_just_as_replicas_came_does_not_keep_further_ones_away():
    workload = Workload(cost=lambda done: 2 if done < 0.1 else 4, steps=200)
    assert autoscaled(workload, 0).history == [1, 3, 5]


def test_work_that_grows_over_two_measurements_is_not_taken_for_replicas_that_do_not_help():
    assert not reversals(autoscaled(WORKLOADS["jump"], 6).history)


def test_a_full_cluster_does_not_wind_the_number_up():
    assert autoscaled(WORKLOADS["steady"]._replace(steps=100, room=2), 0).history == [1, 4]
