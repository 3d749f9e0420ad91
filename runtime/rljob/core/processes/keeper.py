"""Ends all that a worker has started, once the worker or its parent ends.

A signal to the worker's process group would miss a program in a session of its own, and nobody
would send it after a killed parent. So a keeper stands between the parent and the worker. Linux
hands it the worker's orphans, wherever they have gone.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
END = signal.SIGUSR2
"""Tells a keeper to kill its worker."""


def end_with_parent(number: signal.Signals) -> None:
    """Have this process get the signal when its parent dies, however that happens."""
    _prctl(PR_SET_PDEATHSIG, number)


def fork_worker() -> None:
    """Return in a new process. This one becomes its keeper, and ends in the way that it does."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    end_with_parent(END)
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    if worker := os.fork():
        code = _wait_for(worker)
        _kill_descendants()
        _exit_with(code)
    end_with_parent(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait_for(worker: int) -> int:
    """Reap children until the worker is among them, and return its exit code."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that has no handler
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status)
        if not pid and signal.sigwait({signal.SIGCHLD, END}) == END:
            os.kill(worker, signal.SIGKILL)


def _kill_descendants() -> None:
    """Kill our children, then theirs as they become ours, until none is left that we may kill."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # which raises if there is none, and saves the search
            if not (killed := list(filter(_kill, _children()))):
                return
            for pid in killed:
                os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(folder.name))
    return found


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def _exit_with(code: int) -> NoReturn:
    """Exit with this code, or die of the signal that a negative one names."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    os._exit(code)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
