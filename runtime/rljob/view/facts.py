"""A status in words."""

from collections import defaultdict

from rljob.api.status import ADVICE, EvaluationStatus, PodStatus, Status
from rljob.view.run import SavedSample
from rljob.view.text import duration, number, plain

NAMED_REPLICAS = 4
"""How many replicas in one state are named. More are only counted."""


def time_left(status: Status) -> str:
    if status.phase != "Running" or not status.throughput:
        return ""
    return f"{duration(status.throughput.seconds_remaining)} left"


def facts(status: Status) -> dict[str, str]:
    """What the status knows, as short texts by label."""
    found = {}
    if pace := status.throughput:
        found["Pace"] = f"{number(pace.step_seconds)} s a step, {pace.tokens_per_second:,} tokens/s"
        if pace.bottleneck:
            found["Bottleneck"] = f"{pace.bottleneck}. {ADVICE[pace.bottleneck]}"
    if policy := status.policy:
        measures = {
            "version {}": policy.version,
            "synced in {} s": policy.sync_seconds,
            "staleness {}": policy.staleness,
            "mismatch KL {}": policy.mismatch_kl,
        }
        known = (
            form.format(number(value)) for form, value in measures.items() if value is not None
        )
        found["Policy"] = ", ".join(known)
    if pods := status.inference.pods:
        found["Replicas"] = _replicas(pods)
    if (replay := status.router_replay) and replay.active:
        found["Router replay"] = f"agreement {number(replay.agreement)}"
    if results := status.evaluation:
        found["Evaluation"] = "\n".join(map(evaluation, results))
    if saved := status.checkpoint:
        best = f"; the best is step {saved.best_step}" if saved.best_step else ""
        found["Checkpoint"] = f"step {saved.step}{best}"
    if status.restarts:
        found["Restarts"] = str(status.restarts)
    return {label: plain(text) for label, text in found.items()}


def evaluation(result: EvaluationStatus) -> str:
    scores = f"reward {number(result.reward)}, pass@{result.k} {number(result.pass_at_k)}"
    return plain(f"{result.name} at step {result.step}: {scores}")


def caption(sample: SavedSample) -> str:
    parts = ", ".join(f"{name} {number(value)}" for name, value in sample.rewards.items())
    score = f"reward {number(sample.reward)}" + (f" ({parts})" if len(sample.rewards) > 1 else "")
    return plain(f"step {sample.step}, row {sample.row}: {sample.error or score}")


def _replicas(pods: list[PodStatus]) -> str:
    alike = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: -1 if pod.version is None else pod.version):
        state = "starting" if pod.version is None else f"version {pod.version}"
        alike[state + (", verified" if pod.verified else "")].append(pod.name)
    return "\n".join(
        f"{state}: {', '.join(names[:NAMED_REPLICAS])}"
        + (f" and {more} more" if (more := len(names) - NAMED_REPLICAS) > 0 else "")
        for state, names in reversed(alike.items())
    )
