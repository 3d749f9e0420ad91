"""Simulates runs with `inference.autoscale`, against the same runs fixed at `maxReplicas`.

python -m benchmarks.autoscale

The engines, the rewards, the learner and the pods' starts are simulated. What is measured of them,
and what is decided from that, is the work of the product's own code.
"""

import argparse
import heapq
import itertools
import math
import random
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import NamedTuple

from rljob.api.spec import Spec
from rljob.api.status import AutoscaleStatus
from rljob.api.wire import IdlePace
from rljob.replicas.crowding import RequestTimes
from rljob.telemetry.bottleneck import Waits
from rljob.telemetry.load import BatchTimes, LoadMeter
from rljob.telemetry.timing import Spent, WaitSplitter
from rljob_operator.policies.autoscale import Situation, choose

PROMPTS, SAMPLES, MOST_REPLICAS = 16, 8, 8
PASS_SECONDS, TOKEN_SECONDS = 0.005, 66e-6
"""What a pass of an engine takes, and what each sample in it adds: about those of Qwen3-4B."""
START_SECONDS, DRAIN_SECONDS, SYNC_SECONDS = (150, 270), 30, 0.3


class Workload(NamedTuple):
    """Each function is given the share of the run that is done."""

    length: Callable[[float], float] = lambda done: 1000
    """The mean tokens of a sample. The longest have twice as many."""
    cost: Callable[[float], float] = lambda done: 4
    """What a sample adds to a pass, in TOKEN_SECONDS. It grows with the model and the context."""
    learner: Callable[[float], float] = lambda done: 12
    """The seconds of a step's update."""
    rewards: Callable[[float], float] = lambda done: 1
    """The seconds to score a batch, one group after another."""
    noise: float = 0.1
    """The deviation of a batch's lengths, and of its update's time."""
    slower: float = 1
    """How many times as long as its sidecar has timed a pass takes, however few its samples."""
    staleness: int = 2
    steps: int = 600
    room: int = MOST_REPLICAS
    """The replicas that the cluster has GPUs for."""


WORKLOADS = {
    "longer": Workload(length=lambda done: 400 * (1 + 3 * done)),
    "longer-both": Workload(
        length=lambda done: 1000 * (1 + done),
        cost=lambda done: 2 * (1 + done),
        learner=lambda done: 10 * (1 + done),
    ),
    "outgrown": Workload(length=lambda done: 500 * (1 + 3 * done)),
    "jump": Workload(cost=lambda done: 2 if done < 0.5 else 8),
    "steady": Workload(),
    "noisy": Workload(noise=0.4),
    "waves": Workload(cost=lambda done: 6 if done * 20 % 2 < 1 else 2),
    "on-policy": Workload(staleness=0),
    "long-tail": Workload(length=lambda done: 4000, cost=lambda done: 0.1, learner=lambda done: 3),
    "mistimed": Workload(
        length=lambda done: 4000, cost=lambda done: 0.01, learner=lambda done: 3, slower=2
    ),
    "slow-rewards": Workload(rewards=lambda done: 1 if done < 0.3 else 120),
}


@dataclass(eq=False)
class SimulatedGroup:
    step: int
    lengths: list[int]
    cost: float
    began: float
    left: int = SAMPLES


@dataclass(eq=False)
class SimulatedReplica:
    """An engine whose passes each give a token to every sample, and take longer for each."""

    pace: IdlePace
    """As its sidecar has timed it."""
    ready_at: float
    passes: float = 0
    pass_seconds: float = PASS_SECONDS
    samples: list[tuple[float, int, SimulatedGroup]] = field(default_factory=list)
    """A heap, by the pass at which each ends."""

    @property
    def next_end(self) -> float:
        return (self.samples[0][0] - self.passes) * self.pass_seconds if self.samples else math.inf


@dataclass
class SimulatedBatch:
    waits: Waits = field(default_factory=Waits)
    times: BatchTimes = field(default_factory=BatchTimes)
    arrived: list[Spent] = field(default_factory=list)
    fed: int = 0
    waited: float = 0


class Simulation:
    """One run, from the moment at which its first replicas are ready."""

    def __init__(self, workload: Workload, seed: int, inference: dict[str, object]) -> None:
        self.workload, self.seed, self.random = workload, seed, random.Random(seed)
        self.spec = Spec.model_validate(
            {
                "model": {"name": "simulated"},
                "dataset": {"source": "simulated"},
                "rewards": [{"name": "exact", "builtin": "exact"}],
                "rollout": {"promptsPerStep": PROMPTS, "samplesPerPrompt": SAMPLES},
                "training": {"steps": workload.steps},
                "sync": {"maxStaleness": workload.staleness},
                "inference": inference,
            }
        )
        first = self.spec.inference.within_range()
        self.chosen = AutoscaleStatus(replicas=first, spec_replicas=first)
        self.history = [first]
        """The replicas asked for, at first and after each decision."""
        self.now = self.replica_seconds = self._stepped = self._rewards_free = 0.0
        self._step, self._order = 0, itertools.count()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._replicas = [self._new_replica(0) for _ in range(first)]
        self._batches: dict[int, SimulatedBatch] = {}
        self._meter, self._splitter = LoadMeter(), WaitSplitter()
        self._idle_since: float | None = 0
        self._start_seconds = self.random.uniform(*START_SECONDS)

    @property
    def gpu_seconds(self) -> float:
        """Of the trainer's one GPU and of the replicas, also while they start and drain."""
        return self.now + self.replica_seconds

    def run(self) -> "Simulation":
        for step in range(1, self.workload.staleness + 2):
            self._open(step)
        while self._step < self.workload.steps:
            first = min(self._replicas, key=lambda replica: replica.next_end)
            timer = self._timers[0][0] - self.now if self._timers else math.inf
            ends = first.next_end < timer
            self._advance(first.next_end if ends else timer)
            self._end_sample(first) if ends else heapq.heappop(self._timers)[2]()
        return self

    @property
    def _ready(self) -> list[SimulatedReplica]:
        return [replica for replica in self._replicas if replica.ready_at <= self.now]

    def _new_replica(self, ready_at: float) -> SimulatedReplica:
        timed = PASS_SECONDS / self.workload.slower * self.random.uniform(0.9, 1.2)
        return SimulatedReplica(IdlePace(request_seconds=0, token_seconds=timed), ready_at)

    def _after(self, seconds: float, call: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), call))

    def _advance(self, seconds: float) -> None:
        self.now += seconds
        self.replica_seconds += seconds * len(self._replicas)
        for replica in self._replicas:
            replica.passes += seconds / replica.pass_seconds

    def _noise(self, step: int, purpose: str) -> float:
        """The same for any number of replicas."""
        source, deviation = random.Random(f"{self.seed}/{step}/{purpose}"), self.workload.noise
        return source.lognormvariate(-(deviation**2) / 2, deviation)

    def _open(self, step: int) -> None:
        workload, source = self.workload, random.Random(f"{self.seed}/{step}")
        self._batches[step], done = SimulatedBatch(), step / workload.steps
        mean = workload.length(done) * self._noise(step, "lengths")
        for _ in range(PROMPTS):
            usual = mean * source.lognormvariate(-0.08, 0.4)
            drawn = (usual * source.lognormvariate(-0.045, 0.3) for _ in range(SAMPLES))
            lengths = [math.ceil(min(length, 2 * workload.length(done))) for length in drawn]
            group = SimulatedGroup(step, lengths, workload.cost(done) * TOKEN_SECONDS, self.now)
            self._after(SYNC_SECONDS, partial(self._send, group, lengths))

    def _send(self, group: SimulatedGroup, lengths: list[float] | list[int]) -> None:
        replica = min(self._ready, key=lambda one: len({each for *_, each in one.samples}))
        for length in lengths:
            heapq.heappush(replica.samples, (replica.passes + length, next(self._order), group))
            replica.pass_seconds += group.cost

    def _end_sample(self, replica: SimulatedReplica) -> None:
        *_, group = heapq.heappop(replica.samples)
        replica.pass_seconds -= group.cost
        group.left -= 1
        if not group.left:
            scoring = self.workload.rewards(group.step / self.workload.steps) / PROMPTS
            self._rewards_free = max(self.now, self._rewards_free) + scoring
            spent = Spent(self.now - group.began, self._rewards_free - self.now)
            self._after(spent.rewards, partial(self._arrive, group, spent))

    def _arrive(self, group: SimulatedGroup, spent: Spent) -> None:
        batch = self._batches[group.step]
        times = RequestTimes(1, max(group.lengths), spent.inference - SYNC_SECONDS, SYNC_SECONDS)
        crowding = times.crowding(replica.pace for replica in self._ready)
        batch.times.add(spent.inference, crowding, self.now)
        batch.arrived.append(spent)
        self._splitter.see(spent)
        if group.step == self._step + 1 and self._idle_since is not None:
            batch.waited += self.now - self._idle_since
            self._feed()

    def _feed(self) -> None:
        """The learner takes the groups of its batch as they come."""
        step = self._step + 1
        batch, self._idle_since = self._batches[step], None
        if fresh := len(batch.arrived) - batch.fed:
            batch.fed += fresh
            update = self.workload.learner(step / self.workload.steps) * self._noise(step, "update")
            self._after(update * fresh / PROMPTS, self._feed)
        elif batch.fed < PROMPTS:
            self._idle_since = self.now
        else:
            self._end_step(batch)

    def _end_step(self, batch: SimulatedBatch) -> None:
        batches = self.workload.staleness + 1
        parts = self._splitter.split(batch.waited, batch.arrived[-1], batches)
        batch.waits.inference, batch.waits.rewards = parts.inference, parts.rewards
        seconds, self._stepped = self.now - self._stepped, self.now
        self._meter.add(seconds, batch.waits, batch.times, len(self._ready), batches)
        self._step += 1
        if self._step + batches <= self.workload.steps:
            self._open(self._step + batches)
        if self.spec.inference.autoscale:
            self._scale()
        if following := self._batches.get(self._step + 1):
            following.times.take_up(self.now, complete=len(following.arrived) == PROMPTS)
            self._feed()

    def _scale(self) -> None:
        now, ready = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=self.now), self._ready
        load = self._meter.load(len(ready))
        seen = Situation(now, self._step, load, len(ready), self._start_seconds)
        self.chosen = choose(self.spec, self.chosen, seen)
        if self.chosen.replicas != self.history[-1]:
            self.history.append(self.chosen.replicas)
        while len(self._replicas) < min(self.chosen.replicas, self.workload.room):
            self._replicas.append(self._new_replica(self.now + self.random.uniform(*START_SECONDS)))
        gone = self._replicas[self.chosen.replicas :]
        del self._replicas[self.chosen.replicas :]
        for replica in gone:  # its samples go on elsewhere, with the tokens that they have
            self.replica_seconds += DRAIN_SECONDS
            for end, _, group in replica.samples:
                self._send(group, [end - replica.passes])


def autoscaled(workload: Workload, seed: int, start: int = 1) -> Simulation:
    inference = {"replicas": start, "autoscale": {"maxReplicas": MOST_REPLICAS}}
    return Simulation(workload, seed, inference).run()


def fixed(workload: Workload, seed: int, replicas: int = MOST_REPLICAS) -> Simulation:
    return Simulation(workload, seed, {"replicas": replicas}).run()


def best_fixed(base: Simulation) -> Simulation:
    """The same run with the fewest fixed replicas that take at most 110% of its time."""
    run = cache(partial(fixed, base.workload, base.seed))
    fewest = bisect_left(range(MOST_REPLICAS), True, 1, key=lambda n: run(n).now <= 1.1 * base.now)
    return run(fewest)


def compared(run: Simulation, base: Simulation) -> str:
    return (
        f"{run.now / base.now:.1%} of {base.now / 3600:.1f} hours, "
        f"{run.gpu_seconds / base.gpu_seconds:.1%} of the GPU hours, "
        f"replicas {' '.join(map(str, run.history))}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=Workload().steps)
    parser.add_argument("--start", type=int, default=1, help="the replicas to start with")
    args = parser.parse_args()
    for name, seed in itertools.product(args.workloads, range(args.seeds)):
        workload = WORKLOADS[name]._replace(steps=args.steps)
        base = fixed(workload, seed)
        print(f"{name}, seed {seed}: {compared(autoscaled(workload, seed, args.start), base)}")
        if not seed:
            print(f"{name}, seed {seed}, best fixed: {compared(best_fixed(base), base)}")


if __name__ == "__main__":
    main()
