"""A rule for each kind of trouble. It gives the evidence and what to try, or None if all is well.

Most figures look the same when a run has solved its task as when it has broken down. So most rules
also ask what has become of the reward.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.api.status import EvaluationStatus
from rljob.telemetry.learning.curves import Curves, Series

NOTABLE = 0.1
"""The least change of the reward that matters, as a share of the samples' range."""
ENTROPY_LEFT, REWARD_MISSED = 0.15, 0.25
REWARD_LOST = 0.25
"""The share of its best value that a reward has lost when it is given up for another."""
SHORT_BY_DESIGN = 32
"""Completions that are cut at fewer tokens than this are meant to be."""
MOSTLY_CUT, OFTEN_CUT, MORE_CUT = 0.5, 0.2, 0.15
LASTING_RISE, SPIKE = 10, 20
NORMS = 3
"""The gradient's rise lasts for this many steps, and as many before it tell what is usual."""
MOST_COMPARED = 100
SAMPLER_KL, HARMFUL_KL, RUINOUS_KL = 0.02, 0.1, 1.0


def entropy_collapsed(curves: Curves, spec: Spec) -> str | None:
    entropy, reward = curves.entropy, curves.reward
    if not (entropy.has_trend and reward.has_trend):
        return None
    if entropy.recent.mean >= ENTROPY_LEFT * entropy.start.mean:
        return None
    unsolved = curves.highest - reward.recent.mean > REWARD_MISSED * curves.span > 0
    if not unsolved or reward.recent.mean - reward.previous.mean > reward.margin / 2:
        return None
    return (
        f"the policy has stopped exploring: its entropy fell from {entropy.start} to "
        f"{entropy.recent}, and the reward stands at {reward.recent.mean:.3g} where samples have "
        f"reached {curves.highest:.3g}. Lower training.learningRate, or set "
        "training.loss.entropyCoefficient"
    )


def reward_gamed(curves: Curves, spec: Spec) -> str | None:
    signs = {one.name: math.copysign(1, one.weight) for one in spec.rewards}
    # Longer answers are the usual price of better ones.
    lengths = {one.name for one in spec.rewards if one.builtin == "length"}
    unpaid = {one.name for one in spec.rewards if not one.weight}
    known = {name: series for name, series in curves.rewards.items() if series.has_trend}
    for name, losing in known.items():
        before, now = losing.best(sign := signs.get(name, 1)), losing.recent
        least = max(losing.margin, REWARD_LOST * max(abs(before.mean), abs(now.mean)))
        if name in lengths or sign * (before.mean - now.mean) <= least:
            continue
        for other, gaining in known.items():
            if other not in (name, *unpaid) and _is_won(gaining, signs.get(other, 1)):
                return (
                    f"the reward {other} is won at the cost of {name}: it went from "
                    f"{gaining.start} to {gaining.recent}, while {name} went from {before} to "
                    f"{now.mean:.3g}. Read the best samples. Raise the weight of {name}, or have "
                    f"{other} pay only when {name} is met"
                )
    return None


def length_limit_reached(curves: Curves, spec: Spec) -> str | None:
    cut, longest = curves.truncated, curves.longest
    if not (cut.has_window and len(longest)):
        return None
    tokens, share = longest.tail(cut.width).max(), cut.recent.mean
    risen = cut.has_trend and share >= max(OFTEN_CUT, cut.start.mean + max(MORE_CUT, cut.margin))
    # A teacher scores the beginning of an answer as well as a whole one.
    if tokens < SHORT_BY_DESIGN or not (risen or (share >= MOSTLY_CUT and spec.reward_names)):
        return None
    before = f", up from {cut.start.mean:.0%} at the start" if risen else ""
    return (
        f"{share:.0%} of the samples in steps {cut.recent.first}-{cut.recent.last} ran into the "
        f"length limit{before}, and the longest had {tokens:.0f} tokens. If they were getting "
        "somewhere, raise rollout.maxTokens and model.maxLength. If they ramble, add the `length` "
        "reward, and check that no reward pays for length"
    )


def gradient_exploding(curves: Curves, spec: Spec) -> str | None:
    gradient = curves.gradient
    if len(norms := gradient.tail()) < 2 * NORMS:
        return None
    usual, width = np.median(norms[:-NORMS]), gradient.width
    remedy = (
        "Lower training.learningRate, and continue from an earlier checkpoint. If the rewards "
        "have grown as much, bound them, or set training.advantage.scale"
    )
    if (least := norms[-NORMS:].min()) > LASTING_RISE * usual:
        return (
            f"the gradient's norm, usually {usual:.3g}, has been {least:.3g} or more since step "
            f"{gradient.step(-NORMS)}. {remedy}"
        )
    # Clipping makes a lone spike harmless, as a rule.
    peak = int(norms[-width:].argmax()) - width
    step = gradient.step(peak)
    if norms[peak] > SPIKE * usual and (fall := _fall(curves, since=step)):
        return (
            f"the gradient's norm, usually {usual:.3g}, reached {norms[peak]:.3g} at step {step}, "
            f"and {fall}. {remedy}"
        )
    return None


def mismatch_exploding(curves: Curves, spec: Spec) -> str | None:
    if len(curves.sampler) >= NORMS and (own := np.median(curves.sampler.tail(NORMS))) > SAMPLER_KL:
        replay = "" if spec.router_replay.enabled else " With experts, set routerReplay.enabled."
        return (
            f"the sampler and the trainer disagree under the very same weights: samplerKL is "
            f"{own:.3g}, where under 0.01 is healthy.{replay} Remove any inference.args that "
            "change the numerics, such as a quantised KV cache, or try another model.dtype"
        )
    mismatch = curves.mismatch
    if not mismatch.has_window or (kl := np.median(mismatch.tail(mismatch.width))) <= HARMFUL_KL:
        return None
    # A small model that learns fast moves this far too.
    if not (fall := _fall(curves, since=mismatch.recent.first)) and kl <= RUINOUS_KL:
        return None
    return (
        f"the policy moves too far from the one that sampled: the median mismatchKL is {kl:.3g} "
        f"in steps {mismatch.recent.first}-{mismatch.recent.last}{f', and {fall}' if fall else ''}"
        ". Lower training.learningRate or sync.maxStaleness"
    )


def held_out_not_rising(curves: Curves, results: Sequence[EvaluationStatus]) -> str | None:
    """Judge the last of one held-out set's results against those before it."""
    reward, now = curves.reward, results[-1]
    if not reward.has_trend or now.reward is None or now.standard_error is None:
        return None
    trained, least = reward.at(now.step), max(reward.margin, NOTABLE * curves.span)
    # That of a difference, twice over. A small set's is often too low, so its largest stands in.
    error = 2 * math.sqrt(2) * max(one.standard_error or 0 for one in results)
    for then in results[: -1 : len(results) // MOST_COMPARED + 1]:
        if then.reward is None or now.reward >= trained.mean:  # training may only be catching up
            continue
        before = reward.at(then.step)
        gain, own = trained.mean - before.mean, now.reward - then.reward
        if gain > least and own <= error and own + error < gain / 2 and error < gain:
            return (
                f"the training reward rose from {before} to {trained}, while the reward on "
                f"{now.name} went from {then.reward:.3g} at step {then.step} to {now.reward:.3g} "
                f"± {now.standard_error:.2g} at step {now.step}. The policy may have learnt its "
                "rows by heart, or found a shortcut. Compare the samples of both, and train on "
                "more varied rows, or export the best checkpoint"
            )
    return None


def _is_won(reward: Series, sign: float) -> bool:
    """Whether it has gained since the start, and kept that."""
    now, margin = sign * reward.recent.mean, reward.margin
    return now - sign * reward.start.mean > margin >= sign * reward.best(sign).mean - now


def _fall(curves: Curves, since: int) -> str | None:
    """How the reward has fallen from its best, if it has and that step is recent."""
    reward = curves.reward
    if not reward.has_trend or since < reward.previous.first:
        return None
    best = reward.best()
    fallen = best.mean - reward.recent.mean > max(0.75 * reward.margin, NOTABLE * curves.span)
    return f"the reward fell from {best} to {reward.recent}" if fallen else None


AFTER_EACH_STEP: dict[Reason, Callable[[Curves, Spec], str | None]] = {
    Reason.ENTROPY_COLLAPSED: entropy_collapsed,
    Reason.REWARD_GAMED: reward_gamed,
    Reason.LENGTH_LIMIT_REACHED: length_limit_reached,
    Reason.GRADIENT_EXPLODING: gradient_exploding,
    Reason.MISMATCH_EXPLODING: mismatch_exploding,
}
