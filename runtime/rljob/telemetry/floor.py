"""Learns how much of the samples' slowness stays when replicas are added.

A replica is timed with one sample. Real passes can be slower at any load, as when they reach
more of a mixture's experts. That looks like crowding, until more replicas fail to mend it.
"""

import math

from rljob.api.wire import InferenceLoad

LEAST_CHANGE = 1.5
"""The factor by which two densities must differ, for the line through them to be trusted."""
LEAST_SHARE = 0.8
"""Of what seemed to be crowding. A floor that explains less is as likely to be noise."""
UNCONFIRMED_SECONDS = 1200
"""How long a floor holds that was seen once. The work may have grown just as the replicas came."""


class SlowdownFloor:
    """The slowdown against the timed pace that would be left with any number of replicas."""

    def __init__(self) -> None:
        self._floor, self._lapses, self._replicas = 1.0, math.inf, 0
        self._least = math.inf
        """The lowest slowdown so far. Far above it, the work has grown, and no floor is sought."""
        self._newest: dict[int, InferenceLoad] = {}
        """For each number of replicas."""

    def corrected(self, load: InferenceLoad, now: float) -> InferenceLoad:
        """Take in new figures, and return them with the floor counted as time alone."""
        if not load.alone_seconds:
            return load
        before, self._replicas = self._newest.get(self._replicas), load.replicas
        self._newest[load.replicas] = load
        self._least = min(self._least, slowdown := _slowdown(load))
        changed = before and before.replicas != load.replicas and _estimate(before, load)
        if changed and slowdown < LEAST_CHANGE * self._least:
            # Older figures may be of other work, so they can only speak against a floor.
            floors = filter(None, (_estimate(other, load) for other in self._newest.values()))
            self._lapses = math.inf if self._floor > 1 else now + UNCONFIRMED_SECONDS
            self._floor = min(floors)
        self._floor = 1 if now > self._lapses else min(self._floor, slowdown)
        return load.model_copy(update={"alone_seconds": load.alone_seconds * self._floor})


def _estimate(*loads: InferenceLoad) -> float | None:
    """The slowdown at a density of zero, by the line through two sets of figures."""
    low, high = sorted(loads, key=_density)
    if (change := _density(high) / _density(low)) < LEAST_CHANGE:
        return None
    floor = (change * _slowdown(low) - _slowdown(high)) / (change - 1)
    return floor if floor - 1 > LEAST_SHARE * (_slowdown(low) - 1) else 1


def _slowdown(load: InferenceLoad) -> float:
    return max(1, load.inference_seconds / load.alone_seconds)


def _density(load: InferenceLoad) -> float:
    """The batches that are in inference together, for each replica."""
    return max(1, load.inference_seconds / load.step_seconds) / load.replicas
