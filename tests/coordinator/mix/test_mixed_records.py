"""What is written about a step in which only a teacher scores one of the datasets."""

import json

import numpy as np

from rljob.core.learner import Update
from rljob.core.types import Batch, Draw, Episode, Group, PreparedGroup, Sample, TrainingData
from rljob.telemetry import highlights, records


def group(dataset, rewards, gap):
    logprobs = np.zeros(2, np.float32)
    sample = Sample(np.arange(2), np.ones(2, bool), logprobs, teacher_logprobs=logprobs - gap)
    episodes = [Episode([sample], 0, False, "text", reward) for reward in rewards]
    training = TrainingData([], [0.0] * len(rewards), True)
    return PreparedGroup(Draw(0, 0, 0, dataset=dataset), Group(0, "prompt", episodes), training)


def test_a_dataset_without_rewards_has_its_own_teacher_kl_and_samples():
    batch = Batch(1, [group("chat", [None, None], 1.5), group("math", [0.0, 1.0], 0.5)])
    line = records.metrics(batch, [Update(True, 8, {})])
    assert (line["reward"], line["teacherKL"]) == (0.5, 1)
    figures = {name: (one["reward"], one["teacherKL"]) for name, one in line["datasets"].items()}
    assert figures == {"chat": (None, 1.5), "math": (0.5, 0.5)}
    shown = map(json.loads, highlights.extremes(records.samples(batch)).splitlines())
    assert [(one["dataset"], one["reward"]) for one in shown] == [
        ("math", 1),
        ("math", 0),
        ("chat", None),
    ]
