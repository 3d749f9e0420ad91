"""Scores held-out sets under one pinned adapter, beside training."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from rljob.api.status import EvaluationStatus
from rljob.api.task import EvaluationSet
from rljob.api.wire import Adapter
from rljob.coordinator.settings import LiveSettings
from rljob.core.concurrency import Supervisor, together
from rljob.core.errors import Reason, SkipRow
from rljob.core.notices import Notices
from rljob.core.types import Sampler
from rljob.replicas.pool import Choose, Replica
from rljob.replicas.publisher import Publisher
from rljob.store.folder import RunFolder
from rljob.store.layout import EVALUATION_JSON, evaluation_file
from rljob.task.task import Task

log = logging.getLogger(__name__)
MOST_FAILED = 0.2
MOST_WAITING = 2
"""Each evaluation that waits its turn keeps an adapter on every replica."""


class EvaluationResults:
    """What the evaluations so far have found."""

    def __init__(self) -> None:
        self.latest: list[EvaluationStatus] = []
        self.scores: dict[int, float | None] = {}
        """The first set's mean reward, by step."""

    @property
    def best(self) -> int | None:
        """The trained step that scored highest."""
        ranked = [
            (score, step) for step, score in self.scores.items() if step and score is not None
        ]
        return max(ranked)[1] if ranked else None


@dataclass
class Evaluator:
    settings: LiveSettings
    notices: Notices
    supervisor: Supervisor
    results: EvaluationResults
    task: Task
    publisher: Publisher
    folder: RunFolder
    new_sampler: Callable[[tuple[object, ...], Choose], Sampler]

    def __post_init__(self) -> None:
        self._running: dict[int, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    async def load(self, step: int) -> None:
        """Take up the results of earlier attempts, which got as far as `step`."""
        for text in await asyncio.to_thread(self.folder.evaluations):
            await self._show(EVALUATION_JSON.validate_json(text))
        if evaluation := self.settings.spec.evaluation:
            due = range(0, step, evaluation.every_steps)
            if missed := [str(one) for one in due if one > max(self.results.scores, default=-1)]:
                steps = ", ".join(missed[-MOST_WAITING - 1 :])
                message = f"the trainer stopped before it had evaluated step {steps}"
                self.notices.warn(Reason.EVALUATION_LOST, message)

    def protected(self) -> set[int]:
        """Steps whose checkpoints are, or may turn out to be, the best."""
        return {*self._running, *filter(None, [self.results.best])}

    def consider(self, adapter: Adapter, *, last: bool = False) -> bool:
        """Start to evaluate the newest adapter if it is due, and say whether it was."""
        evaluation, step = self.settings.spec.evaluation, adapter.version
        if not evaluation or step in self.results.scores or step in self._running:
            return False
        if not last and step % evaluation.every_steps:
            return False
        if not last and len(self._running) > MOST_WAITING:
            self.notices.warn(
                Reason.EVALUATION_BEHIND,
                f"step {step} is not evaluated, as earlier ones are still running. "
                "Raise evaluation.everySteps, or lower maxPrompts",
            )
            return False
        self.publisher.pin(adapter)
        self._running[step] = self.supervisor.spawn(self._run(adapter, evaluation.datasets))
        return True

    async def finish(self) -> None:
        await asyncio.gather(*self._running.values())

    async def _run(self, adapter: Adapter, sets: list[EvaluationSet]) -> None:
        async with self._turn:
            results = [await self._evaluate(one, adapter) for one in sets]
        self.publisher.unpin(adapter)
        name = evaluation_file(adapter.version)
        try:
            await asyncio.to_thread(self.folder.write, name, EVALUATION_JSON.dump_json(results))
        except OSError as problem:
            self.notices.warn(Reason.EVALUATION_NOT_SAVED, f"cannot write {name}: {problem}")
        await self._show(results)
        del self._running[adapter.version]
        for result in results:
            log.info("step %d: %s scores %s", result.step, result.name, result.reward)

    async def _evaluate(self, one: EvaluationSet, adapter: Adapter) -> EvaluationStatus:
        def pinned(replica: Replica) -> Adapter | None:
            return adapter if adapter.name in replica.state.adapters else None

        async def work(rows: Iterator[int]) -> None:
            for row in rows:
                sampler = self.new_sampler((one.name, row), pinned)
                with contextlib.suppress(SkipRow):
                    episodes = (await self.task.evaluate(one.name, row, sampler)).episodes
                    errors.extend(e.error for e in episodes if e.error)
                    if scored := [e.reward for e in episodes if e.reward is not None]:
                        rewards.append(scored)

        # No more at once than one batch, so that training keeps most of the engines.
        rollout, count = self.settings.spec.rollout, self.task.evaluation_rows(one.name)
        workers = rollout.prompts_per_step * rollout.samples_per_prompt // one.samples_per_prompt
        rewards: list[list[float]] = []
        errors: list[str] = []
        rows = iter(range(count))
        await together(work(rows) for _ in range(max(1, min(workers, count))))
        samples = count * one.samples_per_prompt
        unscored = samples - sum(map(len, rewards))
        if len(errors) > MOST_FAILED * samples:  # the rest would give a figure not to be trusted
            rewards = []
            self.notices.warn(
                Reason.EVALUATION_FAILED,
                f"{one.name} has no result at step {adapter.version}, as {len(errors)} of "
                f"{samples} samples could not be scored: {errors[0]}",
            )
        return EvaluationStatus(
            name=one.name,
            step=adapter.version,
            reward=round(fmean(map(fmean, rewards)), 6) if rewards else None,
            pass_at_k=(
                round(fmean(max(row) >= one.pass_reward for row in rewards), 6) if rewards else None
            ),
            k=one.samples_per_prompt,
            unscored=unscored,
        )

    async def _show(self, results: list[EvaluationStatus]) -> None:
        self.results.latest = results
        self.results.scores[results[0].step] = results[0].reward
        await asyncio.to_thread(self.folder.announce_evaluation, EVALUATION_JSON.dump_json(results))
