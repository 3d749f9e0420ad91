"""A folder in a pod, read through one long `kubectl exec` of the reader program."""

import json
from collections.abc import Iterator, Sequence

from rljob.cli.cluster.pod_program import PodProgram, as_command
from rljob.core.errors import Reason, TransientError
from rljob.store import reader

SILENCE_SECONDS = 30


class ReadInterrupted(TransientError):
    """The connection to the pod broke. Another may work."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.READ_INTERRUPTED, f"reading the run's files broke off: {cause}")


class PodFolder(reader.FolderReader):
    """Reads a folder in a pod. `enter` is a command that runs its further arguments there."""

    def __init__(self, enter: Sequence[str], location: str) -> None:
        command = [*enter, *as_command(reader), location]
        self._program = PodProgram(command, ReadInterrupted, SILENCE_SECONDS)
        try:
            list(self._answer())  # the program starts with an empty answer
        except BaseException:
            self.close()
            raise

    def stamps(self, folder: str) -> dict[str, str]:
        return dict(json.loads(b"".join(self._request(folder=folder))))

    def files(self, below: str) -> dict[str, reader.StoredFile]:
        found = json.loads(b"".join(self._request(below=below)))
        return {name: reader.StoredFile(*file) for name, file in found.items()}

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """Stream a file, which must be read to its end before the next request."""
        return self._request(name=name, start=start)

    def close(self) -> None:
        self._program.close()

    def _request(self, **request: object) -> Iterator[bytes]:
        self._program.write(json.dumps(request).encode() + b"\n")
        return self._answer()

    def _answer(self) -> Iterator[bytes]:
        while True:
            kind, length = reader.FRAME.unpack(self._program.read(reader.FRAME.size))
            if kind not in (reader.DATA, reader.END, reader.MISSING, reader.FAILED):
                raise ReadInterrupted("something else in the pod writes to the reader's output")
            payload = self._program.read(length)
            if kind == reader.END:
                return
            if kind == reader.MISSING:
                raise FileNotFoundError
            if kind == reader.FAILED:
                raise OSError(payload.decode(errors="replace"))
            yield payload
