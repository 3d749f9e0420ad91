"""`rljob wait`: for scripts."""

import contextlib
import signal
import time
from collections.abc import Iterator

from rljob.api.status import Status
from rljob.cli.sources import RunSource
from rljob.core.errors import JobError, Reason, TransientError


def wait(source: RunSource) -> None:
    status = source.status()
    while not source.has_ended(status):
        time.sleep(source.poll_seconds)
        with contextlib.suppress(TransientError):
            status = source.status()
    conclude(source.name, status)
    print(f"{source.name} succeeded")


def conclude(name: str, status: Status) -> None:
    if status.phase == "Suspended":
        raise JobError(Reason.STOPPED, f"{name} was stopped at step {status.step}")
    if status.phase == "Failed":
        cause = next((each.reason for each in status.conditions if each.type == "Failed"), "")
        raise JobError(
            Reason.FAILED, f"{name} failed: {': '.join(filter(None, [cause, status.message]))}"
        )


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """It also cuts short a request that hangs."""

    def expire(*_: object) -> None:
        raise JobError(Reason.TIMEOUT, f"the job has not ended within {seconds:g} s. It goes on")

    if not seconds:
        yield
        return
    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
