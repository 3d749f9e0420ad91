"""Samples on which the sampler's mismatch can be told from the policy's own movement."""

import asyncio
import contextlib
import time
from dataclasses import replace

from rljob.algorithms.policy_gradient import datum
from rljob.api.wire import Adapter
from rljob.coordinator.scheduler import Scheduler
from rljob.core.errors import JobError, SkipRow
from rljob.core.types import Datum, Request
from rljob.replicas.pool import pinned
from rljob.task.trajectory import BrokenTurn, Trajectory

EVERY_STEPS = 5
COMPLETIONS, TOKENS = 4, 64
PROMPT_TOKENS = 4096
"""A long prompt gets fewer completions, as the learner may have to read it again for each."""
BEFORE_ALL = 0
"""Their priority in vLLM, where that of a group is its step."""
PATIENCE_SECONDS, MOST_WAITED = 10, 0.01
"""The longest that a step waits for them, and the share of a long run that all may."""


class FreshSamples:
    """Draws a few short completions under the version that the learner has now.

    A batch is mostly of older versions. Batches tend to come in rounds, of which only the first
    step waits for inference, so a draw that is late is tried again in each step of one round. If
    even the last is late, its step waits now and then, and else goes without.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._due, self._may_wait_from = scheduler, 0, 0.0
        self._drawing: asyncio.Task[list[Datum]] | None = None
        self._last_try = False

    def note_measured(self, step: int) -> None:
        self._due = step + EVERY_STEPS

    def start(self, adapter: Adapter) -> None:
        """Start to draw for the step that trains `adapter`, if a measurement is due."""
        scheduler, step = self._scheduler, adapter.version + 1
        staleness = scheduler.settings.spec.sync.max_staleness
        if staleness and step >= self._due and scheduler.request:
            self._drawing = scheduler.supervisor.spawn(self._draw(adapter, scheduler.request))
            self._last_try = step >= self._due + staleness
            if self._last_try:
                self._due = step + EVERY_STEPS

    async def take(self) -> list[Datum]:
        """The completions, or none if they are late."""
        drawing, self._drawing = self._drawing, None
        if not drawing:
            return []
        now = time.monotonic()
        if self._last_try and now >= self._may_wait_from and not drawing.done():
            await asyncio.wait([drawing], timeout=PATIENCE_SECONDS)
            self._may_wait_from = now + (time.monotonic() - now) / MOST_WAITED
        return [] if drawing.cancel() else drawing.result()

    async def _draw(self, adapter: Adapter, model: Request) -> list[Datum]:
        tokens = min(model.max_tokens, TOKENS)
        n = max(1, min(COMPLETIONS, PROMPT_TOKENS // len(model.prompt)))
        request = replace(model, n=n, max_tokens=tokens, routing_from=0)
        key = ("mismatch", adapter.version)
        sampler = self._scheduler.new_sampler(key, pinned(adapter), BEFORE_ALL)
        data = []
        with contextlib.suppress(SkipRow, JobError, BrokenTurn):  # training meets any real fault
            for turn in await sampler.generate(request):
                trajectory = Trajectory()
                trajectory.add(turn, request.input)
                data += [datum(sample, 0) for sample in trajectory.samples()]
        return data
