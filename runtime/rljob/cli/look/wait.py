"""`rljob wait`: waits for the end of a run, and exits as it did."""

import contextlib
import signal
import time
from collections.abc import Iterator

from rljob.api.status import Status
from rljob.cli.sources import RunSource
from rljob.core.errors import JobError, Reason, TransientError


def wait(sources: list[RunSource]) -> None:
    """Wait for all the runs, also after one has failed."""
    failures = []
    for source in sources:
        try:
            with contextlib.closing(source):
                for _ in follow(source):
                    pass
            print(f"{source.name} succeeded")
        except JobError as failure:
            if failure.reason == Reason.TIMEOUT:
                raise
            failures.append(failure)
    if failures:
        raise JobError(failures[0].reason, "; ".join(failure.message for failure in failures))


def follow(source: RunSource) -> Iterator[tuple[Status, TransientError | None]]:
    """Yield each poll's status, or the last one and an outage. Raise unless the run succeeds."""
    status = source.status()
    yield status, None
    while not source.has_ended(status):
        time.sleep(source.poll_seconds)
        try:
            yield (status := source.status()), None
        except TransientError as outage:
            yield status, outage
    if status.phase == "Suspended":
        warm = status.warm_start
        step = f"{warm.step} of the warm start" if warm and not status.step else status.step
        raise JobError(Reason.STOPPED, f"{source.name} was stopped at step {step}")
    if status.phase == "Failed":
        reason = next((each.reason for each in status.conditions if each.type == "Failed"), "")
        cause = ": ".join(filter(None, [reason, status.message]))
        raise JobError(Reason.FAILED, f"{source.name} failed: {cause}")


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise a timeout in the block after `seconds`, even within a request that hangs."""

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
