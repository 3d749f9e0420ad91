"""What all parts of the coordinator share: the live settings, and what to tell the user."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.api.wire import Notice, Settings
from rljob.core.concurrency import Changes, cancel

log = logging.getLogger(__name__)


class Superseded(Exception):
    """A later attempt has taken over. This one must touch nothing more."""


class Context:
    def __init__(self, settings: Settings, attempt: int) -> None:
        self.settings, self.attempt = settings, attempt
        self.changes = Changes()
        """Announces new settings, new adapters and changes among the replicas."""
        self.holdups: dict[str, Notice] = {}
        self.warnings: dict[str, Notice] = {}
        self.admit: Callable[[Spec], None] = lambda _: None
        """Raises JobError for settings that cannot work with this model."""
        self.refused: Notice | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None

    @property
    def spec(self) -> Spec:
        return self.settings.spec

    def configure(self, settings: Settings) -> None:
        if settings.generation <= self.settings.generation:
            return
        try:
            self.admit(settings.spec)
        except JobError as error:  # a mistaken edit must not end a healthy run
            self.refused = Notice(reason=error.reason, message=error.message)
        else:
            self.settings, self.refused = settings, None
            self.changes.notify()

    def hold(self, reason: str, message: str) -> None:
        """Show a problem on the status until it is released."""
        notice = Notice(reason=reason, message=message)
        if reason not in self.holdups:
            log.warning("%s: %s", reason, notice.message)
        self.holdups[reason] = notice

    def release(self, reason: str) -> None:
        self.holdups.pop(reason, None)

    def warn(self, reason: str, message: str) -> None:
        """Tell the user, once for each reason."""
        if reason not in self.warnings:
            notice = self.warnings[reason] = Notice(reason=reason, message=message)
            log.warning("%s: %s", reason, notice.message)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run in the background. An error there ends the run."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.changes.notify()

    async def failure(self) -> NoReturn:
        raise await self.changes.until(lambda: self._failure)

    async def cancel_background(self) -> None:
        await cancel(self._tasks)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
