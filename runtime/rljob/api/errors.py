"""The error that ends a job, and the trainer's exit codes."""

from typing import Any

from rljob.api.reasons import Reason

EXIT_PERMANENT = 78
"""The trainer's exit code after a JobError. The operator does not restart it."""
EXIT_STOPPED = 143
"""Its exit code after SIGTERM, once it has saved a checkpoint."""
EXIT_WORKER_LOST = 75
"""Its exit code after a worker's pod has gone. How that pod ended says whether it was a crash.
It is also a worker's, once its leader has gone."""


class ClassifiedError(Exception):
    """An error whose kind says what to do about it. `rljob.core.errors` lists the kinds."""

    def __init__(self, reason: Reason, message: str) -> None:
        """`message` names the cause and the remedy."""
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without `__init__`, whose parameters differ among subclasses."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class JobError(ClassifiedError):
    """A permanent error, which ends the job."""
