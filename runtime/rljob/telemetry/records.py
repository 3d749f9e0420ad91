"""What is written down about a step: its lines of metrics, outcomes and rollouts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from rljob.core.types import Batch, Episode, Group, Logprobs, PreparedGroup, Update

encode = msgspec.json.Encoder(enc_hook=str).encode


def metrics(batch: Batch, updates: list[Update]) -> dict[str, Any]:
    episodes = batch.episodes
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    ages = [batch.step - 1 - episode.version for episode in episodes]
    tokens = sum(map(generated_tokens, episodes))
    learned = means(update.metrics for update in updates)
    return {
        "step": batch.step,
        "reward": fmean(rewards) if rewards else None,
        "rewards": means(episode.rewards for episode in episodes),
        "staleness": fmean(ages),
        "maxStaleness": max(ages),
        **learned,
        **({} if (kl := teacher_kl(episodes)) is None else {"teacherKL": kl}),
        # Only the first update sees the weights that the step began with.
        "mismatchKL": updates[0].metrics.get("mismatchKL"),
        "tokens": tokens,
        "completionLength": tokens / len(episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        "groupsWithSignal": sum(one.training.has_signal for one in batch.groups),
        "unscoredSamples": sum(one.training.advantages.count(None) for one in batch.groups),
        "discardedGroups": batch.discarded,
        "skippedPrompts": dict(batch.skips),
        "droppedUpdates": sum(not update.applied for update in updates),
    }


def outcomes(batch: Batch) -> bytes:
    trained = sorted(one.draw for one in batch.groups)
    return encode(
        {
            "step": batch.step,
            "trained": [(draw.epoch, draw.row) for draw in trained],
            "skipped": [(draw.epoch, draw.row, reason) for draw, reason in sorted(batch.skipped)],
        }
    )


def rollouts(batch: Batch) -> bytes:
    ordered = sorted(batch.groups, key=lambda one: one.draw)
    return b"".join(line(sample) for one in ordered for sample in samples(batch, one))


def samples(batch: Batch, one: PreparedGroup) -> list[dict[str, Any]]:
    place = {"step": batch.step, "epoch": one.draw.epoch, "row": one.draw.row}
    pairs = zip(one.group.episodes, one.training.advantages, strict=True)
    return [place | _sample(one.group, episode, advantage) for episode, advantage in pairs]


def evaluated(step: int, group: Group) -> bytes:
    place = {"step": step, "row": group.row}
    return b"".join(line(place | _sample(group, episode, None)) for episode in group.episodes)


def _sample(group: Group, episode: Episode, advantage: float | None) -> dict[str, Any]:
    return {
        "version": episode.version,
        "prompt": group.prompt,
        "completion": episode.completion,
        "reward": episode.reward,
        "rewards": episode.rewards,
        "advantage": advantage,
        "error": episode.error,
        **episode.details,
    }


def line(record: Mapping[str, Any]) -> bytes:
    try:
        return encode(record) + b"\n"
    except UnicodeEncodeError:  # half a surrogate pair, from a dataset or the user's code
        text = json.dumps(record, default=str, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace") + b"\n"


def generated_tokens(episode: Episode) -> int:
    return sum(int(np.count_nonzero(sample.trained)) for sample in episode.samples)


def teacher_gaps(episodes: Iterable[Episode]) -> Logprobs:
    """For each sampled token that a teacher scored, the sampler's logprob less the teacher's."""
    gaps = [
        (sample.logprobs - sample.teacher_logprobs)[sample.trained]
        for episode in episodes
        for sample in episode.samples
        if sample.teacher_logprobs is not None
    ]
    joined: Logprobs = np.concatenate([np.empty(0, np.float32), *gaps])
    return joined[~np.isnan(joined)]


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
