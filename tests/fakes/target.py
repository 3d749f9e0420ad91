"""An object for a child process to serve, which fails in whatever way it is told to."""

import multiprocessing
import os
import threading
import time

from rljob.api.errors import JobError
from rljob.core.processes.child import abort


class Target:
    def __init__(self, word):
        if word is None:
            raise JobError("InvalidCode", str(os.getpid()))
        self._word = word

    def repeat(self, times):
        return self._word * times

    def fail(self, error):
        raise error

    def die(self, number):
        os.kill(os.getpid(), number)

    def give_up(self, error, later):
        threading.Timer(0.05, abort, [error]).start() if later else abort(error)

    def terminate_fork(self):
        context = multiprocessing.get_context("fork")
        running = context.Event()
        child = context.Process(target=lambda: (running.set(), time.sleep(5)))
        child.start()
        running.wait()
        child.terminate()
        child.join()
        return child.exitcode
