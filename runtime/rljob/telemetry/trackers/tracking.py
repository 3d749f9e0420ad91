"""Keeps each experiment tracker up to date with the run's history, off training's path.

Nothing is queued for a tracker. Its process reads the history's files, asks the tracker how far
it has got, and sends the rest. So an outage, a crash and a resume are all mended the same way.
"""

import asyncio
import importlib.util
import logging
import math
import secrets
import tempfile
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from rljob.api.base import Message
from rljob.api.training import Trackers
from rljob.core.concurrency import Changes, Supervisor
from rljob.core.errors import Crash, JobError, Reason, TransientError
from rljob.core.notices import Notices
from rljob.core.processes.process import Process
from rljob.core.processes.rpc import deadline
from rljob.core.redact import redact
from rljob.core.retry import retrying
from rljob.store.folder import RunFolder
from rljob.store.layout import METRICS, TRACKERS
from rljob.telemetry.trackers import worker
from rljob.telemetry.trackers.worker import LIBRARIES, FinalState, TrackedRun, Tracker

log = logging.getLogger(__name__)
SEND_SECONDS = 5.0
CHECK_SECONDS = 60.0
CALL_SECONDS = 90.0
LONGEST_REST_SECONDS = 300
LAST_SECONDS = {"Succeeded": 15.0, "Failed": 15.0, "Stopped": 5.0}
"""How long the end of a run waits for trackers. After a stop, the next attempt sends the rest."""
REASONS = {
    "wandb": (Reason.WANDB_FAILING, Reason.WANDB_INCOMPLETE),
    "mlflow": (Reason.MLFLOW_FAILING, Reason.MLFLOW_INCOMPLETE),
    "tensorboard": (Reason.TENSORBOARD_FAILING, Reason.TENSORBOARD_INCOMPLETE),
}


class TrackedRunId(Message):
    """`trackers.json`: what trackers know the run by, in all its attempts."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    started: float = Field(default_factory=time.time)


def wanted(trackers: Trackers) -> list[str]:
    return [name for name in LIBRARIES if getattr(trackers, name)]


def check_trackers(trackers: Trackers, variables: Collection[str]) -> None:
    for name in wanted(trackers):
        if not importlib.util.find_spec(LIBRARIES[name]):
            raise JobError(
                Reason.INVALID_TRACKER,
                f"output.trackers.{name} needs the package {LIBRARIES[name]} where the trainer "
                "runs. The default image has it; elsewhere, install rljob's extra `trackers`",
            )
    mlflow = trackers.mlflow
    if mlflow and not (mlflow.tracking_uri or {"MLFLOW_TRACKING_URI", "*"}.intersection(variables)):
        message = "output.trackers.mlflow needs trackingURI, or MLFLOW_TRACKING_URI in env"
        raise JobError(Reason.INVALID_TRACKER, message)


class Tracking:
    """Feeds each of the job's trackers, from a process of its own."""

    def __init__(self, notices: Notices, supervisor: Supervisor) -> None:
        self._notices, self._supervisor = notices, supervisor
        self.up: dict[str, bool] = {}
        """Whether each tracker works."""
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._ending: FinalState | None = None
        self._changes = Changes()

    async def start(
        self, trackers: Trackers, spec: dict[str, Any], folder: RunFolder, location: str
    ) -> None:
        """Start feeding the trackers. They show `spec`, so it must be redacted."""
        if not (names := wanted(trackers)):
            return
        identity = await asyncio.to_thread(_identity, folder, self._notices)
        run = TrackedRun(
            id=identity.id,
            name=location.rstrip("/").rpartition("/")[2] or identity.id,
            started=identity.started,
            settings=trackers,
            spec=spec,
            warm_start=folder.local_warm_start,
            metrics=folder.local_metrics,
            evaluations=folder.local_evaluations,
            tables=folder.local_tables,
            scratch=folder.local_metrics.parent,
        )
        for name in names:
            self._followers[name] = self._supervisor.spawn(self._follow(name, run, folder))

    async def finish(self, ending: FinalState) -> None:
        self._ending = ending
        self._changes.notify()
        # For one that is down, the end of the run is the last chance. A stop is not.
        waited = {
            task: name
            for name, task in self._followers.items()
            if ending != "Stopped" or self.up.get(name, True)
        }
        if waited:
            _, late = await asyncio.wait(waited, timeout=LAST_SECONDS[ending])
            for task in late:
                problem = f"no answer within {LAST_SECONDS[ending]:g} s of the end"
                self._warn(waited[task], problem, last=True)

    async def _follow(self, name: str, run: TrackedRun, folder: RunFolder) -> None:
        """Feed a tracker until the run has ended, from a new process after each fault."""
        failing, _ = REASONS[name]

        @retrying(pause=2 * SEND_SECONDS, longest=LONGEST_REST_SECONDS, sleep=self._rest)
        async def is_finished() -> bool:
            last_try, since = self._ending is not None, time.monotonic()
            try:
                with tempfile.TemporaryDirectory(dir=run.scratch, ignore_cleanup_errors=True) as at:
                    await self._feed(name, replace(run, scratch=Path(at)), folder)
                return True
            except (TransientError, Crash, OSError) as problem:
                self._warn(name, str(problem), last=last_try)
                # A fault after a long time of work starts the pauses afresh.
                if last_try or time.monotonic() - since > LONGEST_REST_SECONDS:
                    return last_try
                raise TransientError(failing, str(problem)) from None

        while not await is_finished():
            await self._rest(SEND_SECONDS)

    async def _feed(self, name: str, run: TrackedRun, folder: RunFolder) -> None:
        async with deadline(CALL_SECONDS):
            process = await Process.start(worker.open_tracker, name, run)
        try:
            if copy := await process.call(Tracker.file):
                await asyncio.to_thread(folder.begin_copy, copy.name)
            self.up[name], checked, unsaved = True, time.monotonic(), False
            refused_at = -math.inf
            while True:
                ending = self._ending
                async with deadline(CALL_SECONDS):
                    if await process.call(Tracker.send):
                        unsaved = True
                        continue
                    rested = ending or time.monotonic() - refused_at > LONGEST_REST_SECONDS
                    wants_table = run.settings.completions and rested
                    try:
                        if wants_table and await process.call(Tracker.send_table):
                            unsaved = True
                            continue
                    except Crash as problem:  # as with no access to MLflow's artifact store
                        refused_at = time.monotonic()
                        self._warn_of_tables(name, problem)
                    if ending:
                        await process.call(Tracker.close, ending)
                    elif time.monotonic() - checked > CHECK_SECONDS:
                        await process.call(Tracker.check)
                        checked = time.monotonic()
                if copy and (unsaved or ending):
                    unsaved = not await asyncio.to_thread(
                        folder.extend_copy, copy.name, copy.file, urgent=bool(ending)
                    )
                if ending:
                    return
                await self._rest(SEND_SECONDS)
        finally:
            await process.close()

    async def _rest(self, seconds: float) -> None:
        await self._changes.within(seconds, lambda: self._ending)

    def _warn(self, name: str, problem: str, *, last: bool) -> None:
        self.up[name] = False
        message = f"{name} is behind: {_brief(problem)}"
        failing, incomplete = REASONS[name]
        if last and self._ending != "Stopped":
            reason, message = incomplete, f"{message}. {METRICS} has every step"
        else:
            reason, message = failing, f"{message}. It will be sent what it has missed"
        if reason in self._notices.warnings:
            log.warning("%s: %s", reason, message)
        self._notices.warn(reason, message)

    def _warn_of_tables(self, name: str, problem: Crash) -> None:
        """Warn, but let the metrics go on: a server may keep tables in another place."""
        message = f"{name} does not take the tables of completions: {_brief(str(problem))}"
        remedy = "They are tried again, unless output.trackers.completions is set to false"
        self._notices.warn(Reason.TABLES_REFUSED, f"{message}. {remedy}")


def _brief(problem: str) -> str:
    return redact(" ".join(problem.split()))[:400].rstrip(".")


def _identity(folder: RunFolder, notices: Notices) -> TrackedRunId:
    try:
        if recorded := folder.storage.read(TRACKERS):
            return TrackedRunId.model_validate_json(recorded)
    except ValueError:
        notices.warn(Reason.FILE_DAMAGED, f"{TRACKERS} cannot be read, so trackers get a new run")
    identity = TrackedRunId()
    folder.write(TRACKERS, identity.model_dump_json().encode())
    return identity
