"""Keeps the garbage collector away from large libraries."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For a process's first imports. Those of torch make a million objects that live for good:
    looking through them takes a third of the import, and stalls every later full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
