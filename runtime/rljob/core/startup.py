"""What our processes do as they start."""

import contextlib
import gc
import logging
from collections.abc import Iterator


def configure_logging(role: str = "") -> None:
    """Log to standard error. `role` tells apart the processes that share a container's log."""
    logging.basicConfig(format=f"%(asctime)s {role and f'{role} '}%(levelname)s %(message)s")
    for ours in ("rljob", "__main__"):
        logging.getLogger(ours).setLevel(logging.INFO)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Keep the garbage collector away from what is imported in this block.

    torch makes a million objects that live for good. Looking through them takes a third of the
    import, and stalls every later full collection.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
