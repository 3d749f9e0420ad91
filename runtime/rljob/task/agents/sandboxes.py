"""The sandboxes that have called in, and which of them plays which episode.

Like a replica, a sandbox calls in with its whole state, so that no lost message needs repeating.
"""

import asyncio
import logging
import math
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from rljob.api.status import AgentStatus
from rljob.api.wire import POLL_SECONDS
from rljob.core.concurrency import Changes
from rljob.core.errors import ClassifiedError, JobError, Reason
from rljob.core.notices import Notices
from rljob.core.redact import redact
from rljob.task.code.requirements import pip_failure

log = logging.getLogger(__name__)
LOST_SECONDS = 20.0
"""A sandbox that has not called in for this long is gone."""


class Exit(msgspec.Struct):
    """How an episode's process ended."""

    id: str
    code: int
    result: str
    """What a function returned, as JSON, or a command's last line."""
    words: str
    """The end of what it printed."""


class SandboxState(msgspec.Struct):
    name: str
    instance: str
    """New each time that its program starts."""
    digest: str
    """Of the setup that it runs."""
    running: set[str] = set()
    ended: list[Exit] = []
    leaving: bool = False
    problem: str | None = None
    """Why it cannot run the agent."""
    pip_log: str | None = None


class SandboxLost(Exception):
    """The sandbox went away while it played an episode."""

    def __init__(self, *, suspect: bool) -> None:
        self.suspect = suspect
        """Whether the episode may be the cause."""


@dataclass(eq=False)
class Assignment:
    """An episode that is to be played."""

    key: str
    input: bytes
    """The row and its prompt, as JSON."""
    alone: bool
    """Whether it gets a sandbox to itself, to show if it is what kills them."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    sandbox: "ConnectedSandbox | None" = None
    wanted: bool = True
    sent: asyncio.Event = field(default_factory=asyncio.Event)
    exit: asyncio.Future[Exit] = field(default_factory=asyncio.Future)


@dataclass(eq=False)
class ConnectedSandbox:
    name: str
    instance: str
    heard: float = 0
    assigned: dict[str, Assignment] = field(default_factory=dict)
    stopping: bool = False
    """Whether it has yet to hear that an episode is to stop."""
    changes: Changes = field(default_factory=Changes)


class Sandboxes:
    def __init__(self, concurrency: int, digest: str, notices: Notices) -> None:
        self._concurrency, self._digest, self._notices = concurrency, digest, notices
        self._sandboxes: dict[str, ConnectedSandbox] = {}
        self._queue: deque[Assignment] = deque()
        self._changes = Changes()
        self._problem: ClassifiedError | None = None
        self.has_worked = False

    def status(self, *, pods: bool) -> AgentStatus:
        return AgentStatus(
            running=sum(len(one.assigned) for one in self._sandboxes.values()),
            waiting=sum(not one.exit.done() for one in self._queue),
            sandboxes=len(self._sandboxes) if pods else None,
        )

    async def ready(self) -> None:
        """Wait until one has called in, and raise what keeps it from running the agent."""
        await self._changes.until(lambda: self.has_worked or self._problem)
        if self._problem and not self.has_worked:
            raise self._problem

    def resize(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._assign()

    def submit(self, key: str, input: bytes, *, alone: bool) -> Assignment:
        self._queue.append(assignment := Assignment(key, input, alone))
        self._assign()
        return assignment

    def stop(self, assignment: Assignment) -> None:
        """Have it killed. It keeps its place until its sandbox reports the end."""
        assignment.wanted = False
        if sandbox := assignment.sandbox:
            sandbox.stopping = True
            sandbox.changes.notify()

    def withdraw(self, assignment: Assignment) -> None:
        """The same, for a caller that will not wait for that."""
        if assignment.exit.cancel():
            self.stop(assignment)

    async def poll(self, state: SandboxState) -> dict[str, Any]:
        """Take a sandbox's report, and answer when there is something for it to do."""
        if state.digest != self._digest:
            return {"outdated": True}
        if not (sandbox := self._hear(state)):
            return {}

        def new() -> list[Assignment]:
            idle = (one for id, one in sandbox.assigned.items() if id not in state.running)
            return [one for one in idle if one.wanted]

        if not state.ended:
            seconds = min(POLL_SECONDS, LOST_SECONDS / 4)
            await sandbox.changes.within(seconds, lambda: sandbox.stopping or new())
        start, sandbox.stopping = [], False
        for one in new():
            one.sent.set()
            start.append({"id": one.id, "key": one.key, "input": msgspec.Raw(one.input)})
        wanted = {id for id, one in sandbox.assigned.items() if one.wanted}
        return {"start": start, "stop": state.running - wanted}

    async def watch(self) -> NoReturn:
        """Drop the sandboxes that have gone silent, and say when episodes wait for lack of any."""
        while True:
            await asyncio.sleep(min(0.5, LOST_SECONDS / 4))
            for sandbox in list(self._sandboxes.values()):
                if time.monotonic() - sandbox.heard > LOST_SECONDS:
                    self._drop(sandbox)
            if self._sandboxes or not self._queue:
                self._notices.release(Reason.NO_SANDBOXES)
            elif isinstance(self._problem, JobError) and not self.has_worked:
                while self._queue:
                    _fail(self._queue.popleft(), self._problem)
            else:
                cause = self._problem.message if self._problem else "none has called in"
                self._notices.hold(Reason.NO_SANDBOXES, f"waiting for a sandbox ({cause})")

    def _hear(self, state: SandboxState) -> ConnectedSandbox | None:
        sandbox = self._sandboxes.get(state.name)
        if sandbox and sandbox.instance != state.instance:
            self._drop(sandbox)
            sandbox = None
        if state.problem:
            self._problem = _problem(state.problem, state.pip_log)
            self._changes.notify()
            return None
        if not sandbox:
            sandbox = self._sandboxes[state.name] = ConnectedSandbox(state.name, state.instance)
            self._problem, self.has_worked = None, True
            self._changes.notify()
        sandbox.heard = time.monotonic()
        unwanted = (id for id, one in sandbox.assigned.items() if not one.wanted)
        never_begun = [Exit(id, 1, "", "") for id in unwanted if id not in state.running]
        for exit in (*state.ended, *never_begun):
            if (assignment := sandbox.assigned.pop(exit.id, None)) and not assignment.exit.done():
                assignment.exit.set_result(exit)
        if state.leaving:
            self._drop(sandbox, warned=True)
            return None
        self._assign()
        return sandbox

    def _assign(self) -> None:
        while self._queue and self._sandboxes:
            assignment, sandbox = self._queue[0], min(self._sandboxes.values(), key=_load)
            if not assignment.exit.done():
                if _load(sandbox) >= (1 if assignment.alone else self._concurrency):
                    return
                assignment.sandbox, sandbox.assigned[assignment.id] = sandbox, assignment
                sandbox.changes.notify()
            self._queue.popleft()

    def _drop(self, sandbox: ConnectedSandbox, *, warned: bool = False) -> None:
        del self._sandboxes[sandbox.name]
        message = f"{sandbox.name} is gone, and its {len(sandbox.assigned)} episodes begin again"
        if warned:
            log.info("%s", message)
        else:
            advice = "If it ran out of memory, lower agent.concurrency"
            self._notices.warn(Reason.SANDBOX_LOST, f"{message}. {advice}")
        for assignment in sandbox.assigned.values():
            _fail(assignment, SandboxLost(suspect=assignment.sent.is_set() and not warned))
        sandbox.assigned.clear()


def _load(sandbox: ConnectedSandbox) -> float:
    first = next(iter(sandbox.assigned.values()), None)
    return math.inf if first and first.alone else len(sandbox.assigned)


def _fail(assignment: Assignment, error: Exception) -> None:
    if not assignment.exit.done():
        assignment.exit.set_exception(error)


def _problem(message: str, pip_log: str | None) -> ClassifiedError:
    if pip_log is not None:
        return pip_failure("the agent's requirements", pip_log, message)
    return JobError(Reason.INVALID_AGENT, redact(message))
