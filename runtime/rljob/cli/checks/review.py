"""Warns of rewards that would not tell a right answer from a wrong one."""

from rljob.api.datasets import EvaluationSet
from rljob.api.spec import Spec
from rljob.cli.checks.report import say
from rljob.core.types import Episode
from rljob.task.rewards.builtin import NEED_ANSWER

WRONG_ANSWER = "I do not know."
Pairs = list[list[Episode]]
"""For each row that was tried, the episodes of its own answer and of the wrong one."""


def review_scores(spec: Spec, pairs: Pairs) -> None:
    """Warn if no row was scored, or if none scored its two texts differently."""
    if all(right.reward is None and wrong.reward is None for right, wrong in pairs):
        effect = "" if spec.teacher else "; such samples are not trained on"
        say(f"  warning: no reward applied to any of these{effect}")
    elif all(right.reward == wrong.reward for right, wrong in pairs):
        if spec.agent:
            say("  both texts score alike, perhaps because the agent gets one text for every call")
        elif spec.teacher:
            say("  warning: both texts score alike; rewards teach only where they differ")
        else:
            say("  warning: both texts score alike; a model learns only where rewards differ")


def review_passing(spec: Spec, settings: EvaluationSet, pairs: Pairs) -> None:
    """Warn if a wrong answer passes, or could by earning all the rewards for other things."""
    remedy = "Name the reward that decides in passOn, or raise passReward"
    if any(settings.passes(wrong.reward, wrong.rewards) for _, wrong in pairs):
        say(f"  warning: the wrong answer {WRONG_ANSWER!r} would count as a pass. {remedy}")
        return
    named = settings.rewards
    rewards = [reward for reward in spec.rewards if named is None or reward.name in named]
    weights = {reward.name: reward.weight for reward in rewards if reward.weight > 0}
    if settings.pass_on or not weights:
        return
    deciding = {reward.name for reward in rewards if reward.builtin in NEED_ANSWER} or {
        name
        for name in spec.reward_names
        if any(right.rewards.get(name, 0) > wrong.rewards.get(name, 0) for right, wrong in pairs)
    }
    if not deciding:
        own = spec.reward_names[len(spec.rewards) :]
        deciding = set(own or [max(weights, key=weights.__getitem__)])
    bonuses = {name: weight for name, weight in weights.items() if name not in deciding}
    if bonuses and settings.passes(sum(bonuses.values()), {}):
        names = " and ".join(bonuses)
        say(f"  warning: a wrong answer that scores 1 on {names} would count as a pass. {remedy}")
