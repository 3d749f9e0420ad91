"""A child process that serves calls: the child's side. `process.py` is the other."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from rljob.core.rpc import Constructor, answer_next, encode_error

PR_SET_PDEATHSIG = 1
_aborting = threading.Lock()


def end_with_parent(number: signal.Signals) -> None:
    """Have this process get the signal when its parent dies, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def leave_stopping_to_parent() -> None:
    """Outlive SIGINT and SIGTERM, after which the parent may still want a checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    end_with_parent(signal.SIGKILL)


def abort(error: Exception) -> NoReturn:
    """End this child from any of its threads, and have the parent raise `error`."""
    _aborting.acquire()
    os.write(int(sys.argv[2]), encode_error(error))
    os._exit(1)


def main() -> None:
    """Make the object that the parent asks for, and answer calls to it until the parent goes."""
    leave_stopping_to_parent()
    for descriptor in sys.argv[1:3]:
        os.set_inheritable(int(descriptor), False)
    with (
        contextlib.suppress(ConnectionError),  # a killed parent's socket closes before we are told
        socket.socket(fileno=int(sys.argv[1])) as link,
        link.makefile("rwb") as stream,
    ):
        answer_next(constructor := Constructor(), stream)
        while answer_next(constructor.target, stream):
            pass


if __name__ == "__main__":
    main()
