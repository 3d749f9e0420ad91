"""Scores held-out sets under one pinned adapter, beside training."""

import asyncio
import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rljob.api.status import EvaluationStatus
from rljob.api.task import EvaluationSet
from rljob.api.wire import Adapter
from rljob.coordinator.results import EvaluationResults, Tally
from rljob.coordinator.settings import LiveSettings
from rljob.core.concurrency import Supervisor, together
from rljob.core.errors import JobError, Reason, SkipRow, TransientError
from rljob.core.notices import Notices
from rljob.core.retry import retrying
from rljob.core.types import Sampler
from rljob.replicas.pool import Choose, pinned
from rljob.replicas.publisher import Publisher
from rljob.store.evaluations import read_evaluations
from rljob.store.folder import RunFolder
from rljob.store.layout import EVALUATION_JSON, evaluated_samples_file, evaluation_file
from rljob.task.task import Task
from rljob.task.teacher.client import TeacherClient
from rljob.telemetry import records

log = logging.getLogger(__name__)
MOST_WAITING = 2
"""Each evaluation that waits its turn keeps an adapter on every replica."""
RETRY_SECONDS = 2


@dataclass
class Evaluator:
    settings: LiveSettings
    notices: Notices
    supervisor: Supervisor
    results: EvaluationResults
    task: Task
    publisher: Publisher
    folder: RunFolder
    new_sampler: Callable[[tuple[object, ...], Choose, int], Sampler]
    teacher: TeacherClient | None = None

    def __post_init__(self) -> None:
        self._running: dict[int, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        self._damaged: dict[int, str] = {}
        self._announcements: deque[Callable[[], None]] = deque()
        self._files: deque[Callable[[], None]] = deque()
        """The writes that have yet to succeed: for the trackers, and to the storage."""
        self._writing = asyncio.Lock()

    async def load(self, step: int) -> None:
        """Take up the results of earlier attempts, which got as far as `step`."""
        stored, self._damaged = await asyncio.to_thread(read_evaluations, self.folder.storage)
        for results in stored:
            self._show(results)
        await self._save()
        lost = [f"{name} is damaged, and is left out" for name in self._damaged.values()]
        if evaluation := self.settings.spec.evaluation:
            newest = max([*self.results.steps, *self._damaged], default=-1)
            if missed := [str(n) for n in range(0, step, evaluation.every_steps) if n > newest]:
                steps = ", ".join(missed[-MOST_WAITING - 1 :])
                lost.append(f"the trainer stopped before it had evaluated step {steps}")
        if lost:
            self.notices.warn(Reason.EVALUATION_LOST, "; ".join(lost))

    def protected(self) -> set[int]:
        """Steps whose checkpoints are, or may turn out to be, the best."""
        unknown = {*self._running, *self._damaged} - self.results.steps
        return {*unknown, *filter(None, [self.results.best])}

    def consider(self, adapter: Adapter, *, last: bool = False) -> bool:
        """Start to evaluate the newest adapter if it is due, and say whether it was."""
        evaluation, step = self.settings.spec.evaluation, adapter.version
        if not evaluation or step in self.results.steps or step in self._running:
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

    async def run_alone(self, adapter: Adapter) -> None:
        """Evaluate in a job that does nothing else, and so succeeds only with a stored result."""
        self.consider(adapter, last=True)
        await self.finish()
        self.notices.release(Reason.EVALUATING)
        while Reason.EVALUATION_NOT_SAVED in self.notices.holdups:
            await asyncio.sleep(RETRY_SECONDS)
        if void := self.notices.warnings.get(Reason.EVALUATION_FAILED):
            raise JobError(Reason.EVALUATION_FAILED, void.message)

    async def finish(self) -> None:
        await asyncio.gather(*self._running.values())

    async def flush(self) -> None:
        """Try once more to write the results that the storage has not taken."""
        try:
            await self._write()
        except OSError as problem:
            message = f"the trainer ends with an evaluation's result unwritten: {problem}"
            self.notices.warn(Reason.EVALUATION_NOT_SAVED, message)

    async def _write(self) -> None:
        async with self._writing:
            while writes := self._announcements or self._files:
                await asyncio.to_thread(writes[0])
                writes.popleft()
        self.notices.release(Reason.EVALUATION_NOT_SAVED)

    async def _run(self, adapter: Adapter, sets: list[EvaluationSet]) -> None:
        step = adapter.version
        async with self._turn:
            tallies = [await self._evaluate(one, adapter) for one in sets]
        self.publisher.unpin(adapter)
        results = [tally.result(step) for tally in tallies]
        self._warn(step, tallies)
        text = EVALUATION_JSON.dump_json(results)
        self._files.append(functools.partial(self.folder.write, evaluation_file(step), text))
        self._show(results)
        await self._save()
        del self._running[step]
        for one in results:
            counts = f"{one.prompts} of {one.total_prompts} prompts"
            kl = "" if one.teacher_kl is None else f", with a teacherKL of {one.teacher_kl}"
            log.info("step %d: %s scores %s on %s%s", step, one.name, one.reward, counts, kl)

    async def _evaluate(self, one: EvaluationSet, adapter: Adapter) -> Tally:
        def show_progress() -> None:
            if self.settings.spec.standalone:  # where no steps show it
                message = f"evaluating {one.name}: {next(done)} of {count} prompts"
                self.notices.hold(Reason.EVALUATING, message)

        async def work(rows: Iterator[int]) -> None:
            for row in rows:
                # It waits its turn with the newest open batch.
                newest = max(known.version for known in self.publisher.wanted)
                step = newest + 1 + self.settings.spec.sync.max_staleness
                sampler = self.new_sampler((one.name, row), pinned(adapter), step)
                try:
                    group = await self.task.evaluate(one.name, row, sampler)
                    if self.teacher and one.temperature:  # greedy tokens estimate no divergence
                        group = await self.teacher.score(group)
                    tally.add(group.episodes)
                    lines[row] = records.evaluated(adapter.version, group)
                except SkipRow as skip:
                    tally.skip(skip.message)
                show_progress()

        # No more at once than one batch, so that training keeps most of the engines.
        rollout, count = self.settings.spec.rollout, self.task.evaluation_rows(one.name)
        workers = rollout.prompts_per_step * rollout.samples_per_prompt // one.samples_per_prompt
        tally, rows = Tally(one, count, self.settings.spec.is_rewarded(one)), iter(range(count))
        lines, done = [b""] * count, itertools.count()
        show_progress()
        await together(work(rows) for _ in range(max(1, min(workers, count))))
        name = evaluated_samples_file(adapter.version, one.name)
        self._files.append(functools.partial(self.folder.write, name, b"".join(lines)))
        return tally

    def _warn(self, step: int, tallies: list[Tally]) -> None:
        """Warn of all the sets at once, as each reason is told only once."""
        for reason, void in (Reason.EVALUATION_FAILED, True), (Reason.EVALUATION_PARTIAL, False):
            gaps = [
                tally.gap(step, ranked=tally is tallies[0])
                for tally in tallies
                if tally.cause and tally.void == void
            ]
            if gaps:
                self.notices.warn(reason, "; ".join(gaps))

    def _show(self, results: list[EvaluationStatus]) -> None:
        self.results.add(results)
        text = EVALUATION_JSON.dump_json(results)
        self._announcements.append(functools.partial(self.folder.announce_evaluation, text))

    async def _save(self) -> None:
        """Write what is new. If the storage is away, go on trying in the background."""

        async def attempt() -> None:
            try:
                await self._write()
            except OSError as problem:
                message = f"cannot write an evaluation's result, which is kept for later: {problem}"
                self.notices.hold(Reason.EVALUATION_NOT_SAVED, message)
                raise TransientError(Reason.EVALUATION_NOT_SAVED, message) from None

        if Reason.EVALUATION_NOT_SAVED not in self.notices.holdups:  # else that is under way
            try:
                await attempt()
            except TransientError:
                self.supervisor.spawn(retrying(pause=RETRY_SECONDS)(attempt)())
