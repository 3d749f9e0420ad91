"""Real rank processes over gloo, and the steps that they are given."""

import contextlib
import queue
import time

import psutil
import pytest

from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.local import LocalLauncher
from tests.learner.helpers import (
    groups,
    with_advantage,
    with_random_routing,
)


class Ranks(LocalLauncher):
    """A driver in this process, and its ranks' processes."""

    def __init__(self):
        self.losses, self.processes = queue.Queue(), []
        self.driver = Driver(self, self.losses.put)

    def launch(self, *args):
        before = set(psutil.Process().children())
        super().launch(*args)
        self.processes = sorted(set(psutil.Process().children()) - before, key=lambda p: p.pid)

    def kill(self):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def wait_until_gone(self):
        while any(process.is_running() for process in self.processes):
            time.sleep(0.02)


def batches(routed=False):
    """Each a list of calls. Plenty; one sequence, so ranks go empty; no signal; uneven; nothing."""
    idle = [with_advantage(datum, 0.0) for datum in groups(count=4, seed=3)]
    steps = [
        [groups(count=3, seed=0), idle, groups(count=4, seed=1)],
        [groups(count=1, size=1, seed=2)],
        [idle],
        [groups(count=1, size=1, completion=90, seed=4), groups(count=3, seed=5)],
        [],
    ]
    if routed:
        return [[with_random_routing(call, layers=3) for call in calls] for calls in steps]
    return steps


def run(learner, spec, steps, first=1):
    updates = []
    for step, calls in enumerate(steps, first):
        for data in calls:
            learner.accumulate(data)
        if step % 2 == 0 and calls and not calls[0][0].supervised:
            learner.measure(calls[0][:2])
        updates.append(learner.update(spec.training, step, True))
    return updates


def assert_same_updates(found, expected):
    """Adam would hide a gradient of the wrong scale. `gradNorm` does not."""
    assert [(u.applied, u.tokens) for u in found] == [(u.applied, u.tokens) for u in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-3, abs=1e-6)
