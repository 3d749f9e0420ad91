"""Errors that no retry will mend."""

EXIT_PERMANENT = 78
"""The trainer's exit code after a JobError. The operator does not restart it."""
EXIT_STOPPED = 143
"""Its exit code after SIGTERM, once it has saved a checkpoint."""
EXIT_WORKER_LOST = 75
"""Its exit code after a worker's pod has gone. How that pod ended says whether it was a crash.
It is also a worker's, once its leader has gone."""


class JobError(Exception):
    """Ends the job. `reason` is one CamelCase word; `message` names the cause and the remedy.

    A reason that starts with `Invalid` blames the user's input: manifest, model, data or code.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
