"""Keeps each experiment tracker up to date with the run's history, off training's path.

Nothing is queued for a tracker. Its process reads the history's files, asks the tracker how far
it has got, and sends the rest. So an outage, a crash and a resume are all mended the same way.
"""

import asyncio
import contextlib
import importlib.util
import logging
import os
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from rljob.api.base import Message
from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.coordinator.context import Context
from rljob.core.pool import Worker, WorkerLost
from rljob.core.process import ChildDied, ChildError
from rljob.core.redact import redact, redact_spec
from rljob.store.folder import EVALUATIONS, METRICS, RunFolder
from rljob.telemetry.trackers.base import LIBRARIES, TITLES, FinalState, TrackedRun, TrackerFile

log = logging.getLogger(__name__)
IDENTITY = "trackers.json"
SEND_SECONDS = 5.0
CHECK_SECONDS = 60.0
CALL_SECONDS = 90.0
LONGEST_REST_SECONDS = 300
LAST_SECONDS = {"Succeeded": 15.0, "Failed": 15.0, "Stopped": 5.0}
"""The longest that an ending waits. After a stop, the next attempt sends what is left."""


class TrackedRunId(Message):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    started: float = Field(default_factory=time.time)


def wanted(spec: Spec) -> list[str]:
    return [name for name in LIBRARIES if getattr(spec.output.trackers, name)]


def check_trackers(spec: Spec) -> None:
    for name in wanted(spec):
        if not importlib.util.find_spec(LIBRARIES[name]):
            raise JobError(
                "InvalidTracker",
                f"output.trackers.{name} needs the package {LIBRARIES[name]} where the trainer "
                "runs. The default image has it; elsewhere, install rljob's extra `trackers`",
            )
    mlflow = spec.output.trackers.mlflow
    if mlflow and not (mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        message = "output.trackers.mlflow needs trackingURI, or MLFLOW_TRACKING_URI in env"
        raise JobError("InvalidTracker", message)


class Tracking:
    def __init__(self, context: Context, up: dict[str, bool]) -> None:
        """`up` is told, for each tracker, whether it works."""
        self._context, self._up = context, up
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._ending: FinalState | None = None

    async def start(self, folder: RunFolder, scratch: Path, location: str) -> None:
        spec = self._context.spec
        if not (names := wanted(spec)):
            return
        identity = await asyncio.to_thread(_identity, folder)
        run = TrackedRun(
            id=identity.id,
            name=location.rstrip("/").rpartition("/")[2] or identity.id,
            started=identity.started,
            settings=spec.output.trackers,
            spec=redact_spec(spec),
            metrics=scratch / METRICS,
            evaluations=scratch / EVALUATIONS,
            scratch=scratch,
        )
        for name in names:
            self._followers[name] = self._context.spawn(self._follow(name, run, folder))

    async def finish(self, ending: FinalState) -> None:
        self._ending = ending
        self._context.changes.notify()
        # For one that is down, the end of the run is the last chance. A stop is not.
        waited = {
            task: name
            for name, task in self._followers.items()
            if ending != "Stopped" or self._up.get(name, True)
        }
        if waited:
            _, late = await asyncio.wait(waited, timeout=LAST_SECONDS[ending])
            for task in late:
                problem = f"no answer within {LAST_SECONDS[ending]:g} s of the end"
                self._warn(waited[task], problem, last=True)

    async def _follow(self, name: str, run: TrackedRun, folder: RunFolder) -> None:
        rest = SEND_SECONDS
        while True:
            last_try, since = self._ending is not None, time.monotonic()
            try:
                with tempfile.TemporaryDirectory(dir=run.scratch, ignore_cleanup_errors=True) as at:
                    return await self._session(name, replace(run, scratch=Path(at)), folder)
            except (JobError, WorkerLost, ChildDied, ChildError, OSError) as problem:
                self._warn(name, str(problem), last=last_try)
            if last_try:
                return None
            lasted = time.monotonic() - since > LONGEST_REST_SECONDS
            rest = SEND_SECONDS if lasted else min(2 * rest, LONGEST_REST_SECONDS)
            await self._rest(rest)

    async def _session(self, name: str, run: TrackedRun, folder: RunFolder) -> None:
        """Feed the tracker from one process, until the run has ended."""
        worker = await Worker.start("rljob.telemetry.trackers")
        try:
            copy: TrackerFile | None = await worker.call("open", name, run, seconds=CALL_SECONDS)
            if copy:
                await asyncio.to_thread(folder.begin_copy, copy.name)
            self._up[name], checked = True, time.monotonic()
            while True:
                ending, sent = self._ending, False
                while await worker.call("send", seconds=CALL_SECONDS):
                    sent = True
                if ending:
                    await worker.call("close", ending, seconds=CALL_SECONDS)
                elif time.monotonic() - checked > CHECK_SECONDS:
                    await worker.call("check", seconds=CALL_SECONDS)
                    checked = time.monotonic()
                if copy and (sent or ending):
                    await asyncio.to_thread(folder.extend_copy, copy.name, copy.file)
                if ending:
                    return
                await self._rest(SEND_SECONDS)
        finally:
            await worker.kill()

    async def _rest(self, seconds: float) -> None:
        await self._context.changes.within(seconds, lambda: self._ending)

    def _warn(self, name: str, problem: str, *, last: bool) -> None:
        self._up[name] = False
        message = f"{name} is behind: {redact(' '.join(problem.split()))[:400].rstrip('.')}"
        if last and self._ending != "Stopped":
            reason, message = "Incomplete", f"{message}. metrics.jsonl has every step"
        else:
            reason, message = "Failing", f"{message}. It will be sent what it has missed"
        if (reason := TITLES[name] + reason) in self._context.warnings:
            log.warning("%s: %s", reason, message)
        self._context.warn(reason, message)


def _identity(folder: RunFolder) -> TrackedRunId:
    with contextlib.suppress(ValueError):
        if recorded := folder.storage.read(IDENTITY):
            return TrackedRunId.model_validate_json(recorded)
    identity = TrackedRunId()
    folder.write(IDENTITY, identity.model_dump_json().encode())
    return identity
