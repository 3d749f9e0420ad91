"""Scores held-out sets under one pinned adapter, beside training."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from statistics import fmean

from pydantic import TypeAdapter

from rljob.api.status import EvaluationStatus
from rljob.api.task import EvaluationSet
from rljob.api.wire import Adapter
from rljob.coordinator.context import Context
from rljob.coordinator.monitor import Monitor
from rljob.core.concurrency import together
from rljob.core.types import Sampler, SkipRow
from rljob.replicas.pool import Choose, Replica
from rljob.replicas.publisher import Publisher
from rljob.store.folder import EVALUATION, EVALUATIONS, RunFolder, step_file
from rljob.task.task import Task

log = logging.getLogger(__name__)
Results = TypeAdapter(list[EvaluationStatus])
MOST_FAILED = 0.2
MOST_WAITING = 2
"""Each evaluation that waits its turn keeps an adapter on every replica."""


class Evaluator:
    def __init__(
        self,
        context: Context,
        task: Task,
        publisher: Publisher,
        folder: RunFolder,
        monitor: Monitor,
        new_sampler: Callable[[tuple[object, ...], Choose], Sampler],
    ) -> None:
        self._context, self._task, self._publisher = context, task, publisher
        self._folder, self._monitor, self._new_sampler = folder, monitor, new_sampler
        self._running: dict[int, asyncio.Task[None]] = {}
        self._scores: dict[int, float | None] = {}
        """The first set's mean reward, by step."""
        self._turn = asyncio.Lock()

    async def load(self, step: int) -> None:
        """Take up the results of earlier attempts, which got as far as `step`."""
        storage = self._folder.storage
        for name in await asyncio.to_thread(storage.names, EVALUATION):
            if text := await asyncio.to_thread(storage.read, f"{EVALUATION}/{name}"):
                await self._show(Results.validate_json(text))
        if evaluation := self._context.spec.evaluation:
            due = range(0, step, evaluation.every_steps)
            if missed := [str(one) for one in due if one > max(self._scores, default=-1)]:
                steps = ", ".join(missed[-MOST_WAITING - 1 :])
                message = f"the trainer stopped before it had evaluated step {steps}"
                self._context.warn("EvaluationLost", message)

    def protected(self) -> set[int]:
        """Steps whose checkpoints are, or may turn out to be, the best."""
        return {*self._running, *filter(None, [self._monitor.best])}

    def consider(self, adapter: Adapter, *, last: bool = False) -> bool:
        """Start to evaluate the newest adapter if it is due, and say whether it was."""
        evaluation, step = self._context.spec.evaluation, adapter.version
        if not evaluation or step in self._scores or step in self._running:
            return False
        if not last and step % evaluation.every_steps:
            return False
        if not last and len(self._running) > MOST_WAITING:
            self._context.warn(
                "EvaluationBehind",
                f"step {step} is not evaluated, as earlier ones are still running. "
                "Raise evaluation.everySteps, or lower maxPrompts",
            )
            return False
        pin = contextlib.ExitStack()
        pin.enter_context(self._publisher.pin(adapter))
        self._running[step] = self._context.spawn(self._run(adapter, evaluation.datasets, pin))
        return True

    async def finish(self) -> None:
        await asyncio.gather(*self._running.values())

    async def _run(
        self, adapter: Adapter, sets: list[EvaluationSet], pin: contextlib.ExitStack
    ) -> None:
        with pin:
            async with self._turn:
                results = [await self._evaluate(one, adapter) for one in sets]
        name = step_file(EVALUATION, adapter.version, "json")
        try:
            await asyncio.to_thread(self._folder.write, name, Results.dump_json(results))
        except OSError as problem:
            self._context.warn("EvaluationNotSaved", f"cannot write {name}: {problem}")
        await self._show(results)
        del self._running[adapter.version]
        for result in results:
            log.info("step %d: %s scores %s", result.step, result.name, result.reward)

    async def _evaluate(self, one: EvaluationSet, adapter: Adapter) -> EvaluationStatus:
        def pinned(replica: Replica) -> Adapter | None:
            return adapter if adapter.name in replica.state.adapters else None

        async def work(rows: Iterator[int]) -> None:
            for row in rows:
                sampler = self._new_sampler((one.name, row), pinned)
                with contextlib.suppress(SkipRow):
                    episodes = (await self._task.evaluate(one.name, row, sampler)).episodes
                    errors.extend(e.error for e in episodes if e.error)
                    if scored := [e.reward for e in episodes if e.reward is not None]:
                        rewards.append(scored)

        # No more at once than one batch, so that training keeps most of the engines.
        rollout, count = self._context.spec.rollout, self._task.evaluation_rows(one.name)
        workers = rollout.prompts_per_step * rollout.samples_per_prompt // one.samples_per_prompt
        rewards: list[list[float]] = []
        errors: list[str] = []
        rows = iter(range(count))
        await together(work(rows) for _ in range(max(1, min(workers, count))))
        samples = count * one.samples_per_prompt
        unscored = samples - sum(map(len, rewards))
        if len(errors) > MOST_FAILED * samples:  # the rest would give a figure not to be trusted
            rewards = []
            self._context.warn(
                "EvaluationFailed",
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
        self._monitor.evaluation = results
        self._scores[results[0].step] = results[0].reward
        ranked = [
            (score, step) for step, score in self._scores.items() if step and score is not None
        ]
        self._monitor.best = max(ranked)[1] if ranked else None
        await asyncio.to_thread(self._folder.append, {EVALUATIONS: Results.dump_json(results)})
