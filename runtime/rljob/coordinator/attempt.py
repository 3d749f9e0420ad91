"""One attempt at a run: wires the parts together, trains, and ends in good order."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from prometheus_client import CollectorRegistry

from rljob.algorithms.policy_gradient import PolicyGradient
from rljob.api.spec import Spec
from rljob.api.status import CheckpointStatus, InferenceStatus, OutputStatus
from rljob.api.wire import Notice, Report, Settings
from rljob.coordinator.admission import RETRY_SECONDS, Admission, AdmittedTask
from rljob.coordinator.engines import Engines
from rljob.coordinator.evaluation import EvaluationResults, Evaluator
from rljob.coordinator.grading import OUTCOMES, Grading
from rljob.coordinator.loop import TrainingLoop, offer_probes
from rljob.coordinator.scheduler import Scheduler
from rljob.coordinator.settings import LiveSettings
from rljob.core import serving
from rljob.core.concurrency import Changes, Supervisor, race, together
from rljob.core.errors import JobError, Reason
from rljob.core.notices import Notices, worst
from rljob.core.redact import redact_spec
from rljob.learner.client import LearnerClient, StartLearner
from rljob.learner.compile_cache.stored import StoredCache
from rljob.models.support import why_blind
from rljob.replicas.derender import Parser
from rljob.replicas.pool import ReplicaPool
from rljob.replicas.publisher import Publisher
from rljob.replicas.sampler import GroupSampler
from rljob.store.folder import RunFolder
from rljob.store.resume import StartingPoint
from rljob.task.agents.runner import AgentRunner, SandboxPods
from rljob.task.task import Task
from rljob.telemetry.health import Health
from rljob.telemetry.history import StepHistory
from rljob.telemetry.prometheus import RunCollector, RunState
from rljob.telemetry.recorder import Recorder
from rljob.telemetry.trackers.tracking import Tracking, check_trackers

log = logging.getLogger(__name__)
LAST_SAVE_SECONDS = 100


@dataclass(frozen=True)
class AttemptOptions:
    number: int
    output: str
    location: str
    """How the status names `output`."""
    scratch: Path
    token: str
    start_learner: StartLearner
    start_task: Callable[..., Awaitable[Task]] = Task.start
    code: Path | None = None
    pods: SandboxPods | None = None


class Attempt:
    def __init__(
        self, settings: Settings, options: AttemptOptions, notices: Notices, supervisor: Supervisor
    ) -> None:
        self.options, self.notices, self.supervisor = options, notices, supervisor
        self.settings = LiveSettings(settings)
        self.publisher = Publisher()
        self.pool = ReplicaPool(self.settings.serving, options.number, self.publisher, notices)
        self.settings.listeners.append(lambda: self.pool.configure(self.settings.serving))
        self.history, self.evaluations = StepHistory(), EvaluationResults()
        self.tracking = Tracking(notices, supervisor)
        self.metrics = CollectorRegistry()
        self.metrics.register(RunCollector(self._state))
        self.folder: RunFolder | None = None
        self._graded = dict.fromkeys(OUTCOMES, 0)
        self._stage: str | None = "opening the run's storage"
        """What start-up is busy with, until training begins."""
        self._loop: TrainingLoop | None = None
        self._agent: AgentRunner | None = None

    async def run(self, stop: asyncio.Event) -> bool:
        """Train, and say whether the run is complete. After `stop`, its steps are saved first."""
        async with contextlib.AsyncExitStack() as resources:
            # It imports torch while we get ready.
            learner = LearnerClient(self.options.start_learner, self.options.scratch, self.notices)
            resources.push_async_callback(learner.close)

            async def work() -> bool:
                if await race(self._train(learner, resources), stop.wait()) is None:
                    return True
                if self._loop:
                    await self._loop.stop()
                return False

            try:
                complete = bool(await race(work(), self.supervisor.failure(), learner.lost()))
                await self.tracking.finish("Succeeded" if complete else "Stopped")
                return complete
            except JobError:
                if self._loop:  # keep the steps so far, for checkpoint.resumeFrom
                    with contextlib.suppress(Exception):
                        await asyncio.wait_for(self._loop.stop(), LAST_SAVE_SECONDS)
                await self.tracking.finish("Failed")
                raise
            finally:
                await self.supervisor.cancel()

    def report(self) -> Report:
        """The run as the operator is to see it."""
        progress = self.history.progress(self.settings.spec.training.steps)
        progress.inference = InferenceStatus(pods=self.pool.statuses())
        progress.learner = self._loop.learner_status if self._loop else None
        progress.agent = self._agent.status if self._agent else None
        progress.evaluation = self.evaluations.latest or None
        progress.output = OutputStatus(location=self.options.location)
        if (step := self.history.checkpoint) is not None:
            progress.checkpoint = CheckpointStatus(step=step, best_step=self.evaluations.best)
        notice = self.notices.worst_holdup
        if self._stage:
            notice = notice or Notice(reason=Reason.STARTING, message=self._stage)
        else:
            notice = worst([self.pool.holdup(), notice])
        return Report(
            attempt=self.options.number,
            generation=self.settings.generation,
            applying=self.settings.refused or self.pool.applying(),
            state="Running" if self.history.stepped_at else "Starting",
            progress=progress,
            notice=notice,
            warnings=list(self.notices.warnings.values()),
        )

    def _state(self) -> RunState:
        """The run as Prometheus is to see it."""
        return RunState(
            report=self.report(),
            history=self.history,
            steps=self.settings.spec.training.steps,
            rewards=self.settings.spec.reward_names,
            holdups=self.notices.holdups,
            replicas=[replica.state.state for replica in self.pool.replicas.values()],
            trackers=self.tracking.up,
            samples=self._graded,
            agent_episodes=self._agent.outcomes if self._agent else {},
        )

    async def _train(self, learner: LearnerClient, resources: contextlib.AsyncExitStack) -> None:
        options = self.options
        self.supervisor.spawn(self.pool.watch())
        folder = self.folder = RunFolder(options.output, options.number, options.scratch)
        admission = Admission(self.settings, self.notices, folder)
        start = await admission.find_start()
        self.settings.require(lambda spec, names: check_trackers(spec.output.trackers, names))
        config, template = await admission.admit_model()
        spec = self.settings.spec  # it may have been edited during a long download
        commit, checkpoint = start.origin.commit, folder.restored if start.state else None
        engines = Engines(self.settings, self.pool, commit, config, template)

        def follow_engines() -> None:
            if why_blind(self.settings.spec, config):  # as after an edit of inference.args
                self.publisher.withdraw_picture()

        self.settings.listeners.append(follow_engines)
        if not spec.shared_gpu:
            engines.open()

        async def start_task() -> AdmittedTask:
            task = await admission.patiently(
                lambda: options.start_task(
                    spec,
                    folder=options.code,
                    archive=start.code,
                    commit=commit,
                    config=config,
                    scratch=options.scratch,
                    notices=self.notices,
                    pods=options.pods,
                )
            )
            resources.push_async_callback(task.close)
            self._stage, self._agent = "loading the model", task.agent
            if agent := task.agent:
                agent.follow(self.settings.spec)
                self.settings.listeners.append(lambda: agent.follow(self.settings.spec))
            return await admission.admit_task(task)

        async def start_learner() -> None:
            cache, split = StoredCache(folder, options.token), None
            if spec.shared_gpu:
                split = await admission.patiently(lambda: learner.share_gpu(spec, commit))
            if split:
                engines.open(split)
            await admission.patiently(lambda: learner.start(spec, commit, checkpoint, cache))
            await offer_probes(self.settings, self.publisher, learner)
            # A vLLM that sizes its own cache takes what anyone allocates meanwhile out of it.
            if spec.shared_gpu and not split:
                engines.open()

        self._stage = "loading the dataset, the rewards and the model"
        admitted, _ = await together([start_task(), start_learner()])
        assert admitted is not None
        session = await resources.enter_async_context(serving.client(options.token))
        resources.push_async_callback((parser := Parser(self.pool, session)).close)
        new_sampler = functools.partial(GroupSampler, self.pool, session, parser=parser)
        self._loop = await self._assemble(admission, start, admitted, learner, new_sampler)
        self._stage = None
        await self._loop.train()

    async def _assemble(
        self,
        admission: Admission,
        start: StartingPoint,
        admitted: AdmittedTask,
        learner: LearnerClient,
        new_sampler: Callable[..., GroupSampler],
    ) -> TrainingLoop:
        """Take the run up at its starting point, and make the parts that train."""
        settings, notices, supervisor = self.settings, self.notices, self.supervisor
        spec, folder, (task, identity, ledger) = settings.spec, admission.folder, admitted
        adapter = self.publisher.publish(start.step, await learner.export())
        await admission.take_over(task.code.archive)
        held_out = functools.partial(new_sampler, training=False)
        evaluator = Evaluator(
            settings, notices, supervisor, self.evaluations, task, self.publisher, folder, held_out
        )
        recorder = Recorder(folder, self.history, notices, evaluator.protected)
        if start.state:
            log.info("resuming from step %d", start.step)
            await recorder.resume(start.step, own=start.own)
        await admission.patiently_stored(lambda: evaluator.load(start.step if start.own else 0))
        location = self.options.location
        await admission.patiently_stored(
            lambda: self.tracking.start(spec.output.trackers, redact_spec(spec), folder, location)
        )
        outside = any(reward.url or reward.judge for reward in spec.rewards)
        outside |= bool(spec.environment and spec.environment.url)
        grading = Grading(task, notices, self._graded, trusted=start.own or outside)
        algorithm = PolicyGradient(spec.training.loss.name, spec.training.mask_truncated)
        scheduler = Scheduler(
            settings, notices, supervisor, self.pool, ledger, grading, algorithm, new_sampler
        )
        supervisor.spawn(recorder.run())
        supervisor.spawn(self._keep_spec(folder, spec))
        scheduler.start(start.step)
        return TrainingLoop(
            settings=settings,
            supervisor=supervisor,
            pool=self.pool,
            publisher=self.publisher,
            learner=learner,
            ledger=ledger,
            scheduler=scheduler,
            recorder=recorder,
            evaluator=evaluator,
            health=Health(notices),
            identity=identity,
            adapter=adapter,
            sandboxes=bool(self.options.pods),
        )

    async def _keep_spec(self, folder: RunFolder, written: Spec) -> NoReturn:
        """Rewrite the run's copy of the spec after each live edit, unless the run has finished."""
        changes = Changes()
        self.settings.listeners.append(changes.notify)

        def changed() -> bool:
            return self.settings.spec is not written and not folder.keeps_result

        while True:
            await changes.until(changed)
            try:
                await asyncio.to_thread(folder.write_spec, spec := self.settings.spec)
                written = spec
            except OSError:  # the steps' own writes report it
                await asyncio.sleep(RETRY_SECONDS)
