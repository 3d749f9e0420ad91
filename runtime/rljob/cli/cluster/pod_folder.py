"""A folder in a pod, read through one long `kubectl exec` of the reader program."""

import contextlib
import inspect
import json
import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Sequence

from rljob.cli.cluster.kubectl import explain
from rljob.core.errors import ClassifiedError, Reason, TransientError
from rljob.store import reader

SILENCE_SECONDS = 30


class ReadInterrupted(TransientError):
    """The connection to the pod broke. Another may work."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.READ_INTERRUPTED, f"reading the run's files broke off: {cause}")


class PodFolder(reader.FolderReader):
    """Reads a folder in a pod. `enter` is a command that runs its further arguments there."""

    def __init__(self, enter: Sequence[str], location: str) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*enter, "python", "-c", inspect.getsource(reader), location],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )
        try:
            list(self._answer())  # the program starts with an empty answer
        except BaseException:
            self.close()
            raise

    def stamps(self, folder: str) -> dict[str, str]:
        return dict(json.loads(b"".join(self._request(folder=folder))))

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """Stream a file, which must be read to its end before the next request."""
        return self._request(name=name, start=start)

    def close(self) -> None:
        with self._process, self._errors:
            self._process.kill()

    def _request(self, **request: object) -> Iterator[bytes]:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # reading will say why
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._answer()

    def _answer(self) -> Iterator[bytes]:
        while True:
            kind, length = reader.FRAME.unpack(self._read_exactly(reader.FRAME.size))
            if kind not in (reader.DATA, reader.END, reader.MISSING, reader.FAILED):
                raise ReadInterrupted("something else in the pod writes to the reader's output")
            payload = self._read_exactly(length)
            if kind == reader.END:
                return
            if kind == reader.MISSING:
                raise FileNotFoundError
            if kind == reader.FAILED:
                raise OSError(payload.decode(errors="replace"))
            yield payload

    def _read_exactly(self, count: int) -> bytes:
        assert self._process.stdout
        pipe, data = self._process.stdout.fileno(), bytearray()
        while len(data) < count:
            if not select.select([pipe], [], [], SILENCE_SECONDS)[0]:
                raise ReadInterrupted(f"no answer for {SILENCE_SECONDS} s")
            if not (part := os.read(pipe, count - len(data))):
                raise self._exit_error()
            data += part
        return bytes(data)

    def _exit_error(self) -> ClassifiedError:
        self._process.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        last = [line for line in lines if not line.startswith("command terminated")][-1:]
        error = explain("".join(last) or "the pod has ended")
        return error if error.reason == Reason.FORBIDDEN else ReadInterrupted(error.message)
