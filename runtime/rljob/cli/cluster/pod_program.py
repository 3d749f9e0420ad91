"""One of our modules as a program in a pod, through one long `kubectl exec`."""

import contextlib
import inspect
import os
import select
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from types import ModuleType

from rljob.cli.cluster.kubectl import explain
from rljob.core.errors import ClassifiedError, Reason


class PodProgram:
    """A running program's input and output.

    If it ends, or nothing moves for `patience` seconds, the error is `interrupted(cause)`.
    """

    def __init__(
        self, command: Sequence[str], interrupted: Callable[[str], ClassifiedError], patience: float
    ) -> None:
        self._interrupted, self._patience = interrupted, patience
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, bufsize=0
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._input, False)

    def write(self, data: bytes) -> bool:
        """Send all of `data`. False means that the program has ended, and reading says why."""
        rest = memoryview(data)
        with contextlib.suppress(BrokenPipeError):
            while rest:
                self._wait([], [self._input])
                rest = rest[os.write(self._input, rest) :]
        return not rest

    def read(self, count: int) -> bytes:
        """Receive exactly `count` bytes."""
        data = bytearray()
        while len(data) < count:
            self._wait([self._output], [])
            if not (part := os.read(self._output, count - len(data))):
                raise self._exit_error()
            data += part
        return bytes(data)

    def close(self) -> None:
        with self._process, self._errors:
            self._process.kill()

    def _wait(self, readable: list[int], writable: list[int]) -> None:
        if not any(select.select(readable, writable, [], self._patience)):
            raise self._interrupted(f"no answer for {self._patience} s")

    def _exit_error(self) -> ClassifiedError:
        self._process.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        last = [line for line in lines if not line.startswith("command terminated")][-1:]
        error = explain("".join(last) or "the pod has ended")
        return error if error.reason == Reason.FORBIDDEN else self._interrupted(error.message)


def as_command(module: ModuleType) -> list[str]:
    """The command that runs a module from its text, so that the pod needs only Python."""
    return ["python", "-c", inspect.getsource(module)]
