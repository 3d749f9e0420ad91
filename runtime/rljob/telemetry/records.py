"""What is written down about a step: its lines of metrics, outcomes and rollouts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from rljob.core.learner import MAX_RATIO, SAMPLER_KL, Update
from rljob.core.types import Batch, Draw, Episode, Group, Logprobs
from rljob.telemetry.excerpts import shortened

encode = msgspec.json.Encoder(enc_hook=str).encode


def metrics(batch: Batch, updates: list[Update]) -> dict[str, Any]:
    episodes = batch.episodes
    ages = [batch.step - 1 - episode.version for episode in episodes]
    lengths = [episode.length for episode in episodes]
    learned = means(update.metrics for update in updates)
    if ratios := [update.metrics[MAX_RATIO] for update in updates if MAX_RATIO in update.metrics]:
        learned[MAX_RATIO] = max(ratios)
    # Only the first update sees the weights that the step began with.
    mismatch = updates[0].metrics.get("mismatchKL")
    if mismatch is not None and not any(ages):
        learned[SAMPLER_KL] = mismatch
    return {
        "step": batch.step,
        **_rewards(episodes),
        **_spreads(batch),
        **({"datasets": datasets} if (datasets := _datasets(batch)) else {}),
        "staleness": fmean(ages),
        "maxStaleness": max(ages),
        **learned,
        **_teacher(episodes),
        **_sampled_entropy(episodes),
        "mismatchKL": mismatch,
        "tokens": sum(lengths),
        "completionLength": fmean(lengths),
        "minCompletionLength": min(lengths),
        "p95CompletionLength": int(np.percentile(lengths, 95, method="inverted_cdf")),
        "maxCompletionLength": max(lengths),
        "truncated": fmean(episode.truncated for episode in episodes),
        "groupsWithSignal": sum(one.training.has_signal for one in batch.groups),
        "unscoredSamples": sum(one.training.advantages.count(None) for one in batch.groups),
        "discardedGroups": batch.discarded,
        "skippedPrompts": dict(batch.skips),
        "droppedUpdates": sum(not update.applied for update in updates),
    }


def _datasets(batch: Batch) -> dict[str, dict[str, Any]]:
    """The figures of each dataset of a mix that has groups in the batch."""
    figures = {}
    for name in sorted({one.draw.dataset for one in batch.groups if one.draw.dataset}):
        groups = [one for one in batch.groups if one.draw.dataset == name]
        episodes = [episode for one in groups for episode in one.group.episodes]
        counts = {"prompts": len(groups), "epoch": max(one.draw.epoch for one in groups)}
        figures[name] = _rewards(episodes) | counts | _teacher(episodes)
    return figures


def _rewards(episodes: list[Episode]) -> dict[str, Any]:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    parts = means(episode.rewards for episode in episodes)
    return {"reward": fmean(rewards) if rewards else None, "rewards": parts}


def _spreads(batch: Batch) -> dict[str, float]:
    figures: dict[str, float] = {}
    if rewards := [episode.reward for episode in batch.episodes if episode.reward is not None]:
        spread = float(np.std(rewards))
        figures |= {"rewardStd": spread, "minReward": min(rewards), "maxReward": max(rewards)}
        advantages = (value for one in batch.groups for value in one.training.advantages)
        if known := [value for value in advantages if value is not None]:
            figures["advantageStd"] = float(np.std(known))
    return figures


def _sampled_entropy(episodes: list[Episode]) -> dict[str, float]:
    """The sampled tokens' mean surprise, which estimates the entropy of every sample for free."""
    samples = [sample for episode in episodes for sample in episode.samples]
    surprise = -sum(float(one.logprobs[one.trained].sum(dtype=np.float64)) for one in samples)
    tokens = sum(episode.length for episode in episodes)
    return {"sampledEntropy": surprise / tokens + 0.0} if tokens else {}


def _teacher(episodes: list[Episode]) -> dict[str, float]:
    return {} if (kl := teacher_kl(episodes)) is None else {"teacherKL": kl}


def outcomes(batch: Batch) -> bytes:
    trained = sorted(one.draw for one in batch.groups)
    return encode(
        {
            "step": batch.step,
            "trained": [_outcome(draw) for draw in trained],
            "skipped": [_outcome(draw, reason) for draw, reason in sorted(batch.skipped)],
        }
    )


def _outcome(draw: Draw, *reason: str) -> list[int | str]:
    return [draw.epoch, draw.row, *reason, *([draw.dataset] if draw.dataset else [])]


def samples(batch: Batch) -> list[list[dict[str, Any]]]:
    """The record of each sample, by group, in the order in which their rows were drawn."""
    groups = []
    for one in sorted(batch.groups, key=lambda one: one.draw):
        dataset = {"dataset": one.draw.dataset} if one.draw.dataset else {}
        place = {"step": batch.step, **dataset, "epoch": one.draw.epoch, "row": one.draw.row}
        groups.append(_samples(place, one.group, one.training.advantages))
    return groups


def rollouts(groups: list[list[dict[str, Any]]]) -> bytes:
    return b"".join(line(sample) for group in groups for sample in group)


def evaluated(step: int, group: Group) -> bytes:
    place = {"step": step, "row": group.row}
    return b"".join(map(line, _samples(place, group, [None] * len(group.episodes))))


def _samples(
    place: dict[str, Any], group: Group, advantages: Sequence[float | None]
) -> list[dict[str, Any]]:
    answer = shortened(group.answer)  # it may be a whole suite of tests
    return [
        {
            **place,
            "version": episode.version,
            "prompt": group.prompt,
            "completion": episode.completion,
            "answer": answer,
            "reward": episode.reward,
            "rewards": episode.rewards,
            "advantage": advantage,
            "length": episode.length,
            "truncated": episode.truncated,
            "error": episode.error,
            **episode.details,
        }
        for episode, advantage in zip(group.episodes, advantages, strict=True)
    ]


def line(record: Mapping[str, Any]) -> bytes:
    try:
        return encode(record) + b"\n"
    except UnicodeEncodeError:  # half a surrogate pair, from a dataset or the user's code
        text = json.dumps(record, default=str, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace") + b"\n"


def teacher_gaps(episodes: Iterable[Episode]) -> Logprobs:
    """For each sampled token that a teacher scored, the sampler's logprob less the teacher's."""
    gaps = [
        (sample.logprobs - sample.teacher_logprobs)[sample.trained]
        for episode in episodes
        for sample in episode.samples
        if sample.teacher_logprobs is not None
    ]
    joined = np.concatenate([np.empty(0, np.float32), *gaps])
    scored: Logprobs = joined[~np.isnan(joined)]
    return scored


def teacher_kl(episodes: Iterable[Episode]) -> float | None:
    gaps = teacher_gaps(episodes)
    return float(gaps.mean(dtype=np.float64)) if len(gaps) else None


def means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key, over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: fmean(values) for key, values in columns.items()}
