"""Checks that an attempt can take its run up, and only then writes to the run's folder."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from rljob.api.spec import Spec
from rljob.api.training import Lora
from rljob.coordinator.prompts.ledger import Ledger
from rljob.coordinator.prompts.mix import Mix
from rljob.coordinator.settings import LiveSettings
from rljob.core.concurrency import Changes
from rljob.core.digest import digest
from rljob.core.errors import JobError, Reason, TransientError
from rljob.core.notices import Notices
from rljob.core.retry import retrying
from rljob.learner.weights.stored import read_init_from
from rljob.models import adapters, cache, families, hub, support
from rljob.store import layout
from rljob.store.backends import storage_errors
from rljob.store.checkpoints import LedgerState
from rljob.store.folder import RunFolder
from rljob.store.identity import RunIdentity
from rljob.store.recipe import summary
from rljob.store.resume import StartingPoint, find_start
from rljob.store.room import Room
from rljob.task.task import Task

RETRY_SECONDS, LONGEST_SECONDS = 5, 60
OUTAGES = (Reason.SOURCE_UNAVAILABLE, Reason.STORAGE_FAILING)
T = TypeVar("T")


class AdmittedTask(NamedTuple):
    task: Task
    identity: RunIdentity
    ledger: Ledger


@dataclass
class Admission:
    """The steps of a start, in their order. Each waits out an outage of what it reads."""

    settings: LiveSettings
    notices: Notices
    folder: RunFolder
    location: str
    """How the status names the folder."""
    start: StartingPoint = field(init=False)
    _has_room: bool = field(default=False, init=False)

    @property
    def checkpoint(self) -> Path | None:
        """The files of the checkpoint that the attempt starts from."""
        return self.folder.restored if self.start.state else None

    async def find_start(self) -> StartingPoint:
        spec = self.settings.spec
        start = self.start = await self._in_thread(
            lambda: find_start(self.folder, spec, self._check_room)
        )
        self.folder.keeps_result = start.finished
        if start.blank:  # it has nothing to lose, and shows how far the start has got
            await self._in_thread(lambda: self._claim(spec))
        if damage := "; ".join(start.damaged_checkpoints):
            message = f"{damage}. Resuming from step {start.step}"
            self.notices.warn(Reason.CHECKPOINT_DAMAGED, message)
        if names := ", ".join(start.damaged_files):
            message = f"{names} in the run's folder cannot be read, and will be written anew"
            self.notices.warn(Reason.FILE_DAMAGED, message)
        return start

    async def admit_model(self) -> tuple[families.Config, str]:
        """Refuse a model that cannot work before any engine starts on it, and else fetch it.

        Returns its config and its chat template.
        """
        model, commit = self.settings.spec.model, self.start.origin.commit
        config = await self.patiently(lambda: asyncio.to_thread(hub.read_config, model, commit))
        self._config = digest(config)
        self.settings.require(lambda spec, _: support.check(spec, config))
        spec = self.settings.spec
        if families.is_moe(config) and not (spec.router_replay.enabled or spec.standalone):
            self.notices.warn(
                Reason.ROUTER_REPLAY_OFF,
                "this is a mixture-of-experts model: sampler and trainer may choose different "
                "experts, which can destabilise training. Set routerReplay.enabled",
            )
        if idle := support.idle_lora_fields(self.settings.spec):
            self.notices.warn(Reason.LORA_IGNORED, idle)
        await self._in_thread(lambda: self._check_room(commit))
        if not self.start.state:
            await asyncio.to_thread(adapters.refuse_adapter, model, commit)
            await self.admit_adapter(self.settings.spec.lora)
        await cache.fill(model, commit, self.notices)
        template = await self.patiently(lambda: asyncio.to_thread(hub.chat_template, model, commit))
        return config, template

    async def admit_adapter(self, lora: Lora) -> None:
        spec = self.settings.spec
        stored = await self.patiently(
            lambda: asyncio.to_thread(read_init_from, lora, weights=False)
        )
        if stored and (doubt := stored.other_base(spec.model.name)):
            self.notices.warn(Reason.ADAPTER_BASE_DIFFERS, doubt)

    async def admit_task(self, task: Task, more_digests: dict[str, str]) -> AdmittedTask:
        """Compare the task with the run's record, and say what has changed."""
        spec, start, warn = self.settings.spec, self.start, self.notices.warn
        weights = {part.name: part.weight for part in spec.dataset.mix or ()}
        mix = Mix(task.mix, weights) if weights else None
        dataset = mix.fingerprint(task.fingerprint) if mix else task.fingerprint
        identity = RunIdentity.of(spec, start.origin, start.weights, dataset)
        adaptive = spec.dataset.curriculum == "Adaptive"
        state = self._ledger_state(identity)
        ledger = Ledger(mix or task.rows, spec.training.seed, state, adaptive=adaptive)
        digests = await task.digests() | more_digests | {"the model's config.json": self._config}
        if changes := await asyncio.to_thread(start.changes, spec, digests):
            message = f"since step {start.step}, this has changed: {summary(changes)}"
            warn(Reason.RUN_CHANGED, f"{message}. {layout.RECIPE} records it with the next step")
        if task.notes:
            warn(Reason.DATASET_GUESSED, "; ".join(task.notes))
        if task.code.edited:
            warn(
                Reason.CODE_CHANGED,
                f"{', '.join(task.code.edited[:10])} changed, but this run goes on with the copy "
                "of the code and data that it began with. To use the new files, start a new run "
                "with checkpoint.resumeFrom",
            )
        return AdmittedTask(task, identity, ledger)

    def _ledger_state(self, identity: RunIdentity) -> LedgerState:
        """Where to go on in the dataset. A refusal names any settings of the mix that differ."""
        try:
            return self.start.ledger(identity)
        except JobError as error:
            changes = self.start.recipes.changes(self.settings.spec)
            if not (mix := [one for one in changes if one.subject.startswith("dataset.mix")]):
                raise
            raise JobError(error.reason, f"{error.message}. It differs in {summary(mix)}") from None

    async def take_over(self, archive: bytes) -> None:
        """Make the folder this attempt's, with its history cut back to the starting point."""
        spec, start, folder = self.settings.spec, self.start, self.folder

        def write() -> None:
            if start.only_evaluates(spec):  # else a step records the recipe
                start.recipes.note(start.step, spec)
            self._claim(spec)
            folder.write(layout.CODE, archive)
            folder.rewind(start.step if start.own else 0, start.recipes, start.is_warm(spec))
            if not start.own:
                start.inheritance.write(folder)

        await self._in_thread(write)

    async def keep_spec(self, written: Spec) -> NoReturn:
        """Rewrite the run's copy of the spec after each live edit, unless the run has finished."""
        changes = Changes()
        self.settings.listeners.append(changes.notify)

        def changed() -> bool:
            return self.settings.spec is not written and not self.folder.keeps_result

        while True:
            await changes.until(changed)
            try:
                await asyncio.to_thread(self.folder.write_spec, spec := self.settings.spec)
                written = spec
            except OSError:  # the steps' own writes report it
                await asyncio.sleep(RETRY_SECONDS)

    async def patiently_stored(self, call: Callable[[], Awaitable[T]]) -> T:
        """Like `patiently`, for a call whose OSErrors are those of the run's storage."""

        async def try_once() -> T:
            with storage_errors(Reason.INVALID_STORAGE, f"cannot use {self.folder.location}"):
                return await call()

        return await self.patiently(try_once)

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call for as long as a service that it needs is away, and say so meanwhile."""
        held = set()

        def report(problem: TransientError) -> None:
            held.add(problem.reason)
            self.notices.hold(problem.reason, f"waiting to try again: {problem}")

        @retrying(pause=RETRY_SECONDS, longest=LONGEST_SECONDS, only=OUTAGES, report=report)
        async def try_once() -> T:
            return await call()

        result = await try_once()
        for reason in held:
            self.notices.release(reason)
        return result

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await self.patiently_stored(lambda: asyncio.to_thread(call))

    def _check_room(self, commit: str | None) -> None:
        """Refuse disks too small for full weights: once, before anything large is fetched."""
        spec = self.settings.spec
        if spec.training.full_weights and not (spec.standalone or self._has_room):
            room = Room.of(spec, commit)
            room.check_disks(self.folder.storage, self.location, self.folder.restored.parent)
            self._has_room = True

    def _claim(self, spec: Spec) -> None:
        self.folder.claim()
        self.folder.write(layout.ORIGIN, self.start.origin.model_dump_json(indent=1).encode())
        if self.start.blank:  # else it would label another spec's steps, so it waits for its own
            self.folder.write_spec(spec)
