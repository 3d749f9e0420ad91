"""A child process that serves calls: the child's side. `process.py` is the other."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from rljob.core.processes.keeper import end_with_parent, fork_worker
from rljob.core.processes.rpc import Constructor, answer_next, encode_error

HEARTBEAT_SECONDS = 0.5
_aborting = threading.Lock()


def runs_user_code(name: str) -> bool:
    """Whether the worker of this module does. It then has a keeper, and Python's own signals."""
    return name.startswith("rljob.task.") and not name.startswith("rljob.task.text.")


def leave_stopping_to_parent() -> None:
    """Outlive SIGINT and SIGTERM, after which the parent may still want a checkpoint."""

    def ignore(*_: object) -> None:
        """Unlike SIG_IGN, a handler does not pass to the programs that we start."""

    def restore() -> None:
        for number, handler in before.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, handler)

    before = {number: signal.signal(number, ignore) for number in (signal.SIGINT, signal.SIGTERM)}
    os.register_at_fork(after_in_child=restore)
    end_with_parent(signal.SIGKILL)


def abort(error: Exception) -> NoReturn:
    """End this child from any of its threads, and have the parent raise `error`."""
    _aborting.acquire()
    os.write(int(sys.argv[2]), encode_error(error))
    os._exit(1)


def _send_heartbeats(descriptor: int) -> NoReturn:
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        with contextlib.suppress(OSError):
            os.utime(descriptor)


def main() -> None:
    """Make the object that the parent asks for, and answer calls to it until the parent goes."""
    link_descriptor, shared_file, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    for descriptor in (link_descriptor, shared_file):
        os.set_inheritable(descriptor, False)
    if runs_user_code(name):
        fork_worker()
        del sys.argv[1:]  # the user's code may parse them
    else:
        leave_stopping_to_parent()
        threading.Thread(target=_send_heartbeats, args=[shared_file], daemon=True).start()
    with (
        contextlib.suppress(ConnectionError),  # a killed parent's socket closes before we are told
        socket.socket(fileno=link_descriptor) as link,
        link.makefile("rwb") as stream,
    ):
        answer_next(constructor := Constructor(), stream)
        while answer_next(constructor.target, stream):
            pass


if __name__ == "__main__":
    main()
