"""One attempt at a run: start-up, training, and an orderly end."""

import asyncio
import contextlib
import functools
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from prometheus_client import CollectorRegistry

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.coordinator.context import Context
from rljob.coordinator.evaluation import Evaluator
from rljob.coordinator.grading import Grading
from rljob.coordinator.ledger import Ledger
from rljob.coordinator.loop import TrainingLoop, offer_probes
from rljob.coordinator.monitor import Monitor
from rljob.coordinator.scheduler import Scheduler
from rljob.core import serving
from rljob.core.concurrency import race, together
from rljob.core.process import Child
from rljob.learner.client import LearnerClient
from rljob.models import cache, families, hub
from rljob.replicas.pool import LOST_SECONDS, ReplicaPool
from rljob.replicas.publisher import Publisher
from rljob.replicas.sampler import GroupSampler
from rljob.store.folder import CODE, METRICS, RunFolder
from rljob.store.identity import RunIdentity
from rljob.store.resume import StartingPoint, find_start
from rljob.task.task import Task
from rljob.telemetry.prometheus import RunCollector
from rljob.telemetry.recorder import Recorder
from rljob.telemetry.trackers.tracking import Tracking, check_trackers

log = logging.getLogger(__name__)
LAST_SAVE_SECONDS = 100
RETRY_SECONDS = 5
T = TypeVar("T")


async def _start_learner() -> Child:
    return await Child.start("rljob.learner")


@dataclass(frozen=True)
class AttemptOptions:
    output: str
    location: str
    """How the status names `output`."""
    scratch: Path
    token: str
    code: Path | None = None
    lost_seconds: float = LOST_SECONDS
    start_learner: Callable[[], Awaitable[Child]] = _start_learner
    start_task: Callable[..., Awaitable[Task]] = Task.start


class Attempt:
    def __init__(self, context: Context, options: AttemptOptions) -> None:
        self.context, self._options = context, options
        self.publisher = Publisher(context.changes)
        self.pool = ReplicaPool(context, self.publisher, options.lost_seconds)
        self.monitor = Monitor(context, self.pool, options.location)
        self.metrics = CollectorRegistry()
        self.metrics.register(RunCollector(context, self.pool, self.monitor))
        self.folder: RunFolder | None = None
        self._loop: TrainingLoop | None = None
        self._tracking = Tracking(context, self.monitor.trackers)

    async def run(self, stop: asyncio.Event) -> bool:
        """Say whether the run is complete. If `stop` came first, its steps have been saved."""
        async with contextlib.AsyncExitStack() as resources:
            child = await self._options.start_learner()  # it imports torch while we get ready
            resources.push_async_callback(child.kill)
            learner = LearnerClient(child)

            async def work() -> bool:
                if await race(self._train(learner, resources), stop.wait()) is None:
                    return True
                if self._loop:
                    await self._loop.stop()
                return False

            try:
                complete = bool(await race(work(), self.context.failure(), learner.death()))
                await self._tracking.finish("Succeeded" if complete else "Stopped")
                return complete
            except JobError:
                if self._loop:  # keep the steps so far, for checkpoint.resumeFrom
                    with contextlib.suppress(Exception):
                        await asyncio.wait_for(self._loop.stop(), LAST_SAVE_SECONDS)
                await self._tracking.finish("Failed")
                raise
            finally:
                await self.context.cancel_background()

    async def _train(self, learner: LearnerClient, resources: contextlib.AsyncExitStack) -> None:
        context, options = self.context, self._options
        context.spawn(self.pool.watch())
        folder = self.folder = RunFolder(options.output, context.attempt, options.scratch)
        start = await self._patiently(find_start, folder, context.spec)
        if not start.own:  # else the spec may yet be refused, and the run keeps the one it had
            await self._patiently(folder.write_spec, context.spec)
        check_trackers(context.spec)
        for damage in start.damage:
            context.warn("CheckpointDamaged", f"{damage}. Resuming from step {start.step}")
        await self._admit_model(start.origin.commit)
        if not context.spec.shared_gpu:
            self.pool.open(start.origin.commit)

        async def start_task() -> Task:
            task = await options.start_task(
                context.spec,
                folder=options.code,
                archive=start.code,
                commit=start.origin.commit,
                scratch=options.scratch,
            )
            resources.push_async_callback(task.close)
            self.monitor.starting = "loading the model"
            return task

        async def start_learner() -> None:
            checkpoint = folder.restored if start.state else None
            await learner.start(context.spec, start.origin.commit, checkpoint)
            await offer_probes(context, self.publisher, learner)
            # A starting vLLM takes what anyone allocates on its GPU for its own, out of its cache.
            if context.spec.shared_gpu:
                self.pool.open(start.origin.commit)

        self.monitor.starting = "loading the dataset, the rewards and the model"
        task, _ = await together([start_task(), start_learner()])
        assert task is not None
        session = await resources.enter_async_context(serving.client(options.token))
        new_sampler = functools.partial(GroupSampler, context, self.pool, session)
        self._loop = await self._assemble(folder, start, task, learner, new_sampler)
        self.monitor.starting = None
        await self._loop.train()

    async def _patiently(self, call: Callable[..., T], *args: object) -> T:
        """An outage of the hub or the storage must not end a run that is only restarting."""
        while True:
            try:
                return await asyncio.to_thread(call, *args)
            except (hub.HubUnreachable, ConnectionError) as problem:
                if self.context.attempt == 1:
                    raise
                self.monitor.starting = f"waiting to try again: {problem}"
                await asyncio.sleep(RETRY_SECONDS)

    async def _admit_model(self, commit: str | None) -> None:
        """Refuse a model that cannot work before any engine starts on it."""
        context = self.context
        config = await self._patiently(hub.read_config, context.spec.model, commit)
        families.check(context.spec, config)
        if families.is_moe(config) and not context.spec.router_replay.enabled:
            context.warn(
                "RouterReplayOff",
                "this is a mixture-of-experts model: sampler and trainer may choose different "
                "experts, which can destabilise training. Set routerReplay.enabled",
            )

        def admit(spec: Spec) -> None:
            families.check(spec, config)

        context.admit = admit
        await cache.fill(context, commit)

    async def _assemble(
        self,
        folder: RunFolder,
        start: StartingPoint,
        task: Task,
        learner: LearnerClient,
        new_sampler: Callable[..., GroupSampler],
    ) -> TrainingLoop:
        context, spec, monitor = self.context, self.context.spec, self.monitor
        identity = RunIdentity.of(spec, start.origin, task.fingerprint)
        ledger = Ledger(task.rows, spec.training.seed, start.ledger(identity))
        await asyncio.to_thread(folder.write, CODE, task.archive)
        await asyncio.to_thread(folder.write_spec, spec)
        await asyncio.to_thread(folder.rewind, start.step)
        if task.notes:
            context.warn("DatasetGuessed", "; ".join(task.notes))
        if task.code_changed:
            context.warn(
                "CodeChanged",
                "the code has changed, but this run goes on with the copy that it began with. "
                "To use the new code, start a new run with checkpoint.resumeFrom",
            )
        if start.state:
            log.info("resuming from step %d", start.step)
            history = await asyncio.to_thread((folder.restored / METRICS).read_bytes)
            monitor.lines.append(json.loads(history.splitlines()[-1]))
            monitor.checkpoint = start.step if start.own else None
        held_out = functools.partial(new_sampler, training=False)
        evaluator = Evaluator(context, task, self.publisher, folder, monitor, held_out)
        await evaluator.load(start.step if start.own else 0)
        await self._tracking.start(folder, self._options.scratch, self._options.location)
        recorder = Recorder(context, folder, monitor, evaluator.protected)
        grading = Grading(context, task, monitor.samples, proven=start.own)
        scheduler = Scheduler(context, self.pool, ledger, grading, new_sampler, start.step)
        adapter = await self.publisher.publish(start.step, await learner.export())
        context.spawn(recorder.run())
        context.spawn(recorder.keep_spec(spec))
        context.spawn(scheduler.run())
        return TrainingLoop(
            context=context,
            pool=self.pool,
            publisher=self.publisher,
            learner=learner,
            ledger=ledger,
            scheduler=scheduler,
            recorder=recorder,
            evaluator=evaluator,
            identity=identity,
            scratch=self._options.scratch,
            step=start.step,
            adapter=adapter,
        )
