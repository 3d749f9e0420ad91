"""Notices when an episode's thread asks for a signal, which only the main thread can have.

The episode is then given up, and played again with its calls on the main thread.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

OPTIONAL = (signal.SIGINT, signal.SIGTERM)
"""Libraries ask for these in passing, and do without them in a thread."""
_thread = threading.local()


class NeedsMainThread(Exception):
    """The episode was given up, because its code uses signals."""


class _Abandon(BaseException):
    """Passes through the user's `except Exception`."""


def install() -> None:
    """Put the guards in place, before the user's code is imported."""
    os.register_at_fork(after_in_child=lambda: vars(_thread).clear())  # it is the main one there
    for name in ("signal", "alarm", "setitimer"):
        setattr(signal, name, _guarded(getattr(signal, name)))


def watch_this_thread() -> None:
    _thread.asked = False


def has_asked() -> bool:
    return bool(getattr(_thread, "asked", False))


def check() -> None:
    """Give the episode up if it has asked, even if its code caught that."""
    if has_asked():
        raise _Abandon


def _guarded(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def guard(*args: Any, **kwargs: Any) -> Any:
        optional = call.__name__ == "signal" and args[:1] in [(one,) for one in OPTIONAL]
        if hasattr(_thread, "asked") and not optional:
            _thread.asked = True
            check()
        return call(*args, **kwargs)

    return guard
