"""Trying again after an error that may pass."""

import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar, cast

import tenacity

from rljob.core.errors import Reason, TransientError

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Callable[..., Any])


def retrying(
    *,
    pause: float = 0,
    longest: float | None = None,
    tries: int | None = None,
    only: Collection[Reason] | None = None,
    report: Callable[[TransientError], None] = lambda _: None,
    sleep: Callable[[float], Awaitable[None]] | None = None,
) -> Callable[[F], F]:
    """Decorate a function, sync or async, to be called again after a `TransientError`.

    The pause doubles, with some jitter, from `pause` up to `longest` seconds. `report` gets each
    error before its pause. The error of the last of `tries` is raised, as is one whose reason is
    not in `only`.
    """
    limit = pause if longest is None else longest
    backoff = tenacity.wait_exponential(pause) + tenacity.wait_random(0, pause)

    def wait(state: tenacity.RetryCallState) -> float:
        return min(max(backoff(state), _error(state).retry_after), limit)

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, TransientError) and (only is None or error.reason in only)

    options: dict[str, Any] = {"sleep": sleep} if sleep else {}
    decorator = tenacity.retry(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(tries) if tries else tenacity.stop_never,
        wait=wait,
        before_sleep=lambda state: report(_error(state)),
        reraise=True,
        **options,
    )
    return cast(Callable[[F], F], decorator)


def log_wait(subject: str) -> Callable[[TransientError], None]:
    """A `report` that logs why we wait for `subject`, whenever that changes."""
    said = None

    def report(error: TransientError) -> None:
        nonlocal said
        if error.message != said:
            log.info("waiting for %s: %s", subject, said := error.message)

    return report


def _error(state: Any) -> TransientError:
    return cast(TransientError, state.outcome.exception())
