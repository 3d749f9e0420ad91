"""The run as Prometheus metrics. They are read from the monitor at each scrape."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rljob.api.status import Bottleneck
from rljob.coordinator.context import Context
from rljob.coordinator.grading import Outcome
from rljob.coordinator.monitor import Monitor
from rljob.replicas.pool import ReplicaPool

LAST_STEP = {
    "reward": ("reward", "The mean reward."),
    "stepSeconds": ("step_duration_seconds", "The time since the step before."),
    "completionLength": ("completion_tokens", "The mean length of a completion."),
    "truncated": ("truncated_ratio", "The share of samples that ran out of tokens."),
    "staleness": ("staleness_versions", "The mean age of the samples."),
    "mismatchKL": ("mismatch_kl", "How far the trainer's probabilities were from the sampler's."),
    "loss": ("loss", "The loss."),
    "gradNorm": ("gradient_norm", "The gradient's norm before clipping."),
    "routingAgreement": ("replay_agreement_ratio", "Replayed routes that the trainer shares."),
}
"""By column of metrics.jsonl."""
SUMMED = {
    "tokens": ("generated_tokens", "Generated tokens that reached the learner."),
    "discardedGroups": ("discarded_groups", "Groups sampled again: too old, or of a bad replica."),
    "droppedUpdates": ("dropped_updates", "Updates whose loss or gradient was not finite."),
}
WAITS = {
    "Inference": "inferenceWaitSeconds",
    "Rewards": "rewardWaitSeconds",
    "Trainer": "trainerWaitSeconds",
    "Storage": "storageWaitSeconds",
}
Values = float | None | Mapping[str, float | None]


class RunCollector(Collector):
    def __init__(self, context: Context, pool: ReplicaPool, monitor: Monitor) -> None:
        self._context, self._pool, self._monitor = context, pool, monitor

    def collect(self) -> Iterator[Metric]:
        yield from self._progress()
        yield from self._learning()
        yield from self._counts()

    def _progress(self) -> Iterator[Metric]:
        report, steps = self._monitor.report(), self._context.spec.training.steps
        progress, pace = report.progress, report.progress.throughput
        yield _gauge("step", "The steps done.", progress.step)
        yield _gauge("target_steps", "The steps wanted.", steps)
        yield _gauge("attempt", "How many times the trainer has been started.", report.attempt)
        yield _gauge(
            "last_step_timestamp_seconds",
            "When the last step ended, or this attempt's first replica was ready.",
            self._monitor.stepped_at,
        )
        yield _gauge("checkpoint_step", "The newest checkpoint's step.", self._monitor.checkpoint)
        speed = pace.tokens_per_second if pace else None
        yield _gauge("throughput_tokens_per_second", "Over the last few steps.", speed)
        remaining = pace.seconds_remaining if pace else None
        yield _gauge("remaining_seconds", "The time left, at this pace.", remaining)
        yield _gauge(
            "sync_duration_seconds",
            "From the last update until the replicas served its adapter.",
            progress.policy.sync_seconds if progress.policy else None,
        )
        named = {part: int(part == pace.bottleneck) for part in get_args(Bottleneck) if pace}
        yield _gauge("bottleneck", "1 for the part that the others wait for most.", named, "part")
        reasons = [*self._context.holdups, *([report.notice.reason] if report.notice else [])]
        yield _gauge("holdup", "1 while it holds the run up.", dict.fromkeys(reasons, 1), "reason")
        states = [replica.state.state for replica in self._pool.replicas.values()]
        known = {state: states.count(state) for state in ("Starting", "Ready", "Draining", "Wrong")}
        yield _gauge("replicas", "The replicas that have called in.", known, "state")
        yield _gauge("tracker_up", "1 while it works.", self._monitor.trackers, "tracker")

    def _learning(self) -> Iterator[Metric]:
        monitor, spec = self._monitor, self._context.spec
        last = monitor.lines[-1] if monitor.lines else {}
        for column, (name, meaning) in LAST_STEP.items():
            yield _gauge(name, f"{meaning} Of the last step.", last.get(column))
        # Not the further figures that rewards return: the user's code may make up any number.
        names = [*(reward.name for reward in spec.rewards), "environment"]
        parts = {name: last.get("rewards", {}).get(name) for name in names}
        yield _gauge("reward_part", "Each reward's mean in the last step.", parts, "reward")
        for field, name, meaning in (
            ("reward", "evaluation_reward", "The mean reward on a held-out set."),
            ("pass_at_k", "evaluation_pass_ratio", "The share of its prompts that passed."),
            ("step", "evaluation_step", "The step at which it was last evaluated."),
        ):
            results = {result.name: getattr(result, field) for result in monitor.evaluation}
            yield _gauge(name, meaning, results, "dataset")

    def _counts(self) -> Iterator[Metric]:
        monitor = self._monitor
        for column, (name, meaning) in SUMMED.items():
            yield _counter(name, meaning, monitor.totals[column])
        waits = {part: monitor.totals[column] for part, column in WAITS.items()}
        yield _counter("wait_seconds", "The time that the run waited for a part.", waits, "part")
        samples = {outcome: monitor.samples[outcome] for outcome in get_args(Outcome)}
        yield _counter("samples", "Training samples, as they are graded.", samples, "outcome")
        yield _counter("skipped_prompts", "Prompts that were left out.", monitor.skipped, "reason")


def _gauge(name: str, meaning: str, values: Values, *label: str) -> Metric:
    return _filled(GaugeMetricFamily(f"rljob_{name}", meaning, labels=label), values)


def _counter(name: str, meaning: str, values: Values, *label: str) -> Metric:
    return _filled(CounterMetricFamily(f"rljob_{name}", meaning, labels=label), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    """What has not been measured has no sample: a zero would pass for a measurement."""
    if not isinstance(values, Mapping):
        if values is not None:
            family.add_metric([], values)
        return family
    for label, value in values.items():
        if value is not None:
            family.add_metric([label], value)
    return family
