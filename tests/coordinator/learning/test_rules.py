"""The warnings' rules, on made-up runs of a real size with seeded noise."""

import numpy as np
import pytest

from rljob.api.spec import Spec
from rljob.api.status import EvaluationStatus
from rljob.core.notices import Notices
from rljob.telemetry.learning.watch import LearningWatch
from tests.rig import merge

STEPS = 400
SPEC = {
    "model": {"name": "m"},
    "dataset": {"source": "rows.jsonl"},
    "rewards": [{"name": "right", "builtin": "math"}, {"name": "tidy", "function": "m:tidy"}],
    "training": {"steps": STEPS},
    "evaluation": {"datasets": [{"name": "test"}]},
}
HEALTHY = {
    "right": (0.3, 0.7),
    "tidy": (0.6, 0.95),
    "heldOut": (0.35, 0.65),
    "sampledEntropy": (0.8, 0.35),
    "truncated": (0.08, 0.1),
    "maxCompletionLength": (2048,),
    "gradNorm": (0.1, 0.2),
    "groupsWithSignal": (16,),
    "mismatchKL": (0.002, 0.004),
    "samplerKL": (0.0005,),
}
"""Each figure's course, through values that are evenly spread over the run."""


def warnings(seed=0, spec=None, held_out_prompts=500, spike=None, outlier=None, **courses):
    watch = LearningWatch(Spec.model_validate(merge(SPEC, spec or {})), Notices())
    random = np.random.default_rng(seed)
    for step in range(STEPS + 1):
        true = {
            name: np.interp(step, np.linspace(0, STEPS, len(course)), course)
            for name, course in (HEALTHY | courses).items()
        }
        shares = {name: random.binomial(32, true[name]) / 32 for name in ("right", "tidy")}
        line = {"step": step, "rewards": shares, "minReward": 0, "maxReward": 1}
        line["groupsWithSignal"] = round(true["groupsWithSignal"])
        if outlier and step == 3:
            line["minReward" if outlier < 0 else "maxReward"] = outlier
        line["reward"] = sum(shares.values()) / 2
        line["maxCompletionLength"] = true["maxCompletionLength"]
        line["truncated"] = random.binomial(32, true["truncated"]) / 32
        for name, noise in {"sampledEntropy": 0.1, "gradNorm": 0.5, "mismatchKL": 0.5}.items():
            line[name] = true[name] * random.lognormal(sigma=noise)
        line["gradNorm"] *= 1000 if step == spike else 1
        if step % 5 == 1:
            line["samplerKL"] = true["samplerKL"] * random.lognormal()
        if step:
            watch.observe(line)
        if step % 20 == 0:
            scores = random.random(held_out_prompts) < true["heldOut"]
            error = scores.std(ddof=1) / held_out_prompts**0.5
            result = EvaluationStatus(
                name="test", step=step, reward=scores.mean(), standard_error=error
            )
            watch.observe_evaluation([result])
    return [warning.reason for warning in watch.warnings]


def tidy(**fields):
    return {"rewards": [SPEC["rewards"][0], {"name": "tidy", "function": "m:tidy"} | fields]}


SOLVED = {"right": (0.3, 1, 1, 1), "tidy": (0.6, 1, 1, 1), "heldOut": (0.3, 1, 1, 1)}
FLAT = {"right": (0.4,), "tidy": (0.6,), "heldOut": (0.4,)}
BROKEN = {"right": (0.3, 0.5, 0.6, *[0.7] * 8, *[0] * 10), "tidy": (*[0.9] * 11, *[0] * 10)}
LOOK_ALIKES = {
    "an ordinary run": {},
    "one that learns nothing": FLAT,
    "one that is solved, and so sure of itself": SOLVED | {"sampledEntropy": (1, 0.01, 0, 0)},
    "the same with one odd sample": SOLVED | {"sampledEntropy": (1, 0.01, 0, 0), "outlier": 9},
    "a reward that pays only after a while": {
        "groupsWithSignal": (*[0] * 12, *[16] * 28),
        "gradNorm": (*[0.001] * 11, *[0.1] * 29),
    },
    "a held-out set that was solved from the start": {"heldOut": (0.98,)},
    "a held-out set that is too small to tell": {"heldOut": (0.3,), "held_out_prompts": 10},
    "a held-out set with rewards of its own": {
        "heldOut": (0.3,),
        "spec": {"evaluation": {"datasets": [{"name": "test", "rewards": ["tidy"]}]}},
    },
    "a penalty that shrinks": {"tidy": (0.6, 0.1), "heldOut": (0.5,), "spec": tidy(weight=-1)},
    "answers that grow as they get better": {
        "tidy": (0.9, 0.5),
        "heldOut": (0.6,),
        "spec": tidy(function=None, builtin="length"),
    },
    "answers that are cut short on purpose": {"truncated": (1,), "maxCompletionLength": (2,)},
    "a lone spike that does no harm": {"spike": 200},
    "a policy that moves fast and learns": {"mismatchKL": (0.2,)},
}
TROUBLES = [
    ("EntropyCollapsed", FLAT | {"sampledEntropy": (0.8, 0.05, 0.02)}),
    ("HeldOutNotRising", {"right": (0.3, 0.95), "heldOut": (0.35,), "outlier": -10}),
    ("HeldOutNotRising", {"right": (0.1, 0.95), "heldOut": (0.3, 0.6, 0.4)}),
    (
        "RewardGamed",
        {"right": (0.6, 0.6, 0.1), "tidy": (0.2, 0.3, 1), "heldOut": (0.4, 0.45, 0.55)},
    ),
    ("RewardGamed", {"tidy": (0.9, 0.3), "heldOut": (0.6,), "spec": tidy(weight=0)}),
    ("RewardGamed", {"tidy": (0.1, 0.6), "heldOut": (0.2, 0.65), "spec": tidy(weight=-1)}),
    ("RewardGamed", {"right": (0.7, 0.7, 0.7, 0.1), "tidy": (0.2, 1, 1, 1), "heldOut": (0.9,)}),
    ("LengthLimitReached", {"truncated": (0.05, 0.35)}),
    ("LengthLimitReached", {"truncated": (0.8,)}),
    ("GradientExploding", {"gradNorm": (*[0.1] * 20, 50)}),
    ("GradientExploding", BROKEN | {"spike": 200, "heldOut": (0.9,)}),
    ("MismatchExploding", {"samplerKL": (0.0005, 0.0005, 0.1)}),
    ("MismatchExploding", BROKEN | {"mismatchKL": (0.002, 0.3, 0.3), "heldOut": (0.9,)}),
    ("MismatchExploding", {"mismatchKL": (0.002, 0.002, 3)}),
]


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_healthy_run_gets_no_warning(case):
    assert [warnings(seed, **LOOK_ALIKES[case]) for seed in range(2)] == [[]] * 2


@pytest.mark.parametrize(("reason", "case"), TROUBLES)
def test_a_trouble_gets_its_own_warning_and_no_other(reason, case):
    assert [warnings(seed, **case) for seed in range(2)] == [[reason]] * 2
