"""What is written down about a step: its lines of metrics, outcomes and rollouts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from rljob.core.learner import Update
from rljob.core.types import Batch, Draw, Episode, Group, Logprobs, PreparedGroup

encode = msgspec.json.Encoder(enc_hook=str).encode


def metrics(batch: Batch, updates: list[Update]) -> dict[str, Any]:
    episodes = batch.episodes
    ages = [batch.step - 1 - episode.version for episode in episodes]
    tokens = sum(map(generated_tokens, episodes))
    learned = means(update.metrics for update in updates)
    return {
        "step": batch.step,
        **_rewards(episodes),
        **({"datasets": datasets} if (datasets := _datasets(batch)) else {}),
        "staleness": fmean(ages),
        "maxStaleness": max(ages),
        **learned,
        **_teacher(episodes),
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


def rollouts(batch: Batch) -> bytes:
    ordered = sorted(batch.groups, key=lambda one: one.draw)
    return b"".join(line(sample) for one in ordered for sample in samples(batch, one))


def samples(batch: Batch, one: PreparedGroup) -> list[dict[str, Any]]:
    dataset = {"dataset": one.draw.dataset} if one.draw.dataset else {}
    place = {"step": batch.step, **dataset, "epoch": one.draw.epoch, "row": one.draw.row}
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
