"""The run as Prometheus metrics. They are worked out at each scrape."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rljob.api.reasons import Reason
from rljob.api.status import Bottleneck
from rljob.api.wire import Report
from rljob.telemetry.history import StepHistory

LAST_STEP = {
    "reward": ("reward", "The mean reward."),
    "rewardStd": ("reward_stddev", "The rewards' standard deviation."),
    "minReward": ("reward_min", "The lowest reward."),
    "maxReward": ("reward_max", "The highest reward."),
    "advantageStd": ("advantage_stddev", "The advantages' standard deviation."),
    "stepSeconds": ("step_duration_seconds", "The time since the step before."),
    "completionLength": ("completion_tokens", "The mean length of a completion."),
    "minCompletionLength": ("completion_tokens_min", "The length of the shortest completion."),
    "p95CompletionLength": ("completion_tokens_p95", "The 95th percentile of their lengths."),
    "maxCompletionLength": ("completion_tokens_max", "The length of the longest completion."),
    "truncated": ("truncated_ratio", "The share of samples that ran out of tokens."),
    "staleness": ("staleness_versions", "The mean age of the samples."),
    "mismatchKL": ("mismatch_kl", "How far the trainer's probabilities were from the sampler's."),
    "teacherKL": ("teacher_kl", "The KL divergence from the teacher, in nats a sampled token."),
    "entropy": ("entropy", "The policy's entropy, in nats a trained token."),
    "sampledEntropy": ("sampled_entropy", "The sampler's entropy, in nats a sampled token."),
    "clippedLowFraction": ("clipped_low_ratio", "The share of tokens clipped from below."),
    "clippedHighFraction": ("clipped_high_ratio", "The share of tokens clipped from above."),
    "maxRatio": ("importance_weight_max", "The largest importance ratio of a token."),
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
    "Agents": "agentWaitSeconds",
    "Trainer": "trainerWaitSeconds",
    "Storage": "storageWaitSeconds",
}
Values = float | None | Mapping[str, float | None]


@dataclass(frozen=True)
class RunState:
    """What the metrics show of a run, at one moment."""

    report: Report
    history: StepHistory
    steps: int
    rewards: list[str]
    holdups: Iterable[str]
    replicas: list[str]
    """The state of each."""
    trackers: Mapping[str, bool]
    samples: Mapping[str, int]
    agent_episodes: Mapping[str, int]
    """These two are by outcome."""


class RunCollector(Collector):
    def __init__(self, state: Callable[[], RunState]) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        run = self._state()
        return chain(_progress(run), _warm_start(run), _learning(run), _counts(run))


def _progress(run: RunState) -> Iterator[Metric]:
    report = run.report
    progress, pace = report.progress, report.progress.throughput
    yield _gauge("step", "The steps done.", progress.step)
    yield _gauge("target_steps", "The steps wanted.", run.steps)
    yield _gauge("attempt", "How many times the trainer has been started.", report.attempt)
    yield _gauge(
        "last_step_timestamp_seconds",
        "When the last step ended, or this attempt's first replica was ready.",
        run.history.stepped_at,
    )
    yield _gauge(
        "evaluation_hold",
        "Whether an evaluation has the only replica, so that training may wait.",
        report.notice is not None and report.notice.reason == Reason.EVALUATING,
    )
    yield _gauge("checkpoint_step", "The newest checkpoint's step.", run.history.checkpoint)
    speed = pace.tokens_per_second if pace else None
    yield _gauge("throughput_tokens_per_second", "Over the last few steps.", speed)
    remaining = pace.seconds_remaining if pace else None
    yield _gauge("remaining_seconds", "The time left, at this pace.", remaining)
    yield _gauge(
        "sync_duration_seconds",
        "From the last update until the replicas served its version.",
        progress.policy.sync_seconds if progress.policy else None,
    )
    named = {part: int(part == pace.bottleneck) for part in get_args(Bottleneck) if pace}
    yield _gauge("bottleneck", "1 for the part that the others wait for most.", named, "part")
    reasons = [*run.holdups, *([report.notice.reason] if report.notice else [])]
    yield _gauge("holdup", "1 while it holds the run up.", dict.fromkeys(reasons, 1), "reason")
    known = {one: run.replicas.count(one) for one in ("Starting", "Ready", "Draining", "Wrong")}
    yield _gauge("replicas", "The replicas that have called in.", known, "state")
    if agent := progress.agent:
        episodes = {"running": agent.running, "waiting": agent.waiting}
        yield _gauge("agent_open_episodes", "The episodes that have not ended.", episodes, "state")
        yield _gauge("sandboxes", "The sandbox pods that take episodes.", agent.sandboxes)
    yield _gauge("tracker_up", "1 while it works.", run.trackers, "tracker")


def _warm_start(run: RunState) -> Iterator[Metric]:
    warm = run.report.progress.warm_start
    for field, name, meaning in (
        ("step", "step", "The supervised steps done."),
        ("steps", "target_steps", "The supervised steps wanted."),
        ("loss", "loss", "The last supervised step's cross-entropy."),
        ("seconds_remaining", "remaining_seconds", "The warm start's time left, at this pace."),
    ):
        yield _gauge(f"warm_start_{name}", meaning, getattr(warm, field) if warm else None)


def _learning(run: RunState) -> Iterator[Metric]:
    last = run.history.last
    for column, (name, meaning) in LAST_STEP.items():
        yield _gauge(name, f"{meaning} Of the last step.", last.get(column))
    meaning = "The mismatch between trainer and sampler under one version, as last measured."
    yield _gauge("sampler_kl", meaning, run.history.sampler_kl)
    warned = {one.reason: 1 for one in run.report.progress.warnings or ()}
    yield _gauge("learning_warning", "1 once learning has shown this trouble.", warned, "reason")
    # Not the further figures that rewards return: the user's code may make up any number.
    parts = {name: last.get("rewards", {}).get(name) for name in run.rewards}
    yield _gauge("reward_part", "Each reward's mean in the last step.", parts, "reward")
    for column in ("reward", "teacherKL"):
        name, meaning = LAST_STEP[column]
        mix = {dataset: own.get(column) for dataset, own in last.get("datasets", {}).items()}
        yield _gauge(f"dataset_{name}", f"{meaning} By dataset, of the last step.", mix, "dataset")
    for field, name, meaning in (
        ("reward", "evaluation_reward", "The mean reward on a held-out set."),
        ("standard_error", "evaluation_reward_stderr", "That mean's standard error."),
        ("completion_length", "evaluation_completion_tokens", "Its completions' mean length."),
        ("truncated", "evaluation_truncated_ratio", "The share that ran out of tokens."),
        ("pass_at_k", "evaluation_pass_ratio", "The share of its prompts that passed."),
        ("teacher_kl", "evaluation_teacher_kl", "Its KL divergence from the teacher."),
        ("prompts", "evaluation_scored_prompts", "The prompts that its mean reward rests on."),
        ("pass_prompts", "evaluation_pass_prompts", "The prompts that its pass ratio rests on."),
        ("total_prompts", "evaluation_prompts", "The prompts that were to be evaluated."),
        ("step", "evaluation_step", "The step at which it was last evaluated."),
    ):
        results = {one.name: getattr(one, field) for one in run.report.progress.evaluation or ()}
        yield _gauge(name, meaning, results, "dataset")


def _counts(run: RunState) -> Iterator[Metric]:
    history = run.history
    for column, (name, meaning) in SUMMED.items():
        yield _counter(name, meaning, history.totals[column])
    waits = {part: history.totals[column] for part, column in WAITS.items()}
    yield _counter("wait_seconds", "The time that the run waited for a part.", waits, "part")
    yield _counter("samples", "Training samples, as they are graded.", run.samples, "outcome")
    if run.agent_episodes:
        yield _counter("agent_episodes", "The agent's episodes.", run.agent_episodes, "outcome")
    yield _counter("skipped_prompts", "Prompts that were left out.", history.skipped, "reason")


def _gauge(name: str, meaning: str, values: Values, *label: str) -> Metric:
    return _filled(GaugeMetricFamily(f"rljob_{name}", meaning, labels=label), values)


def _counter(name: str, meaning: str, values: Values, *label: str) -> Metric:
    return _filled(CounterMetricFamily(f"rljob_{name}", meaning, labels=label), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    """Add the values that are known. A zero in place of the others would pass for a measurement."""
    if not isinstance(values, Mapping):
        if values is not None:
            family.add_metric([], values)
        return family
    for label, value in values.items():
        if value is not None:
            family.add_metric([label], value)
    return family
