"""Sends files to the receiver program in a pod."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rljob.api.workload import path_in_pod
from rljob.cli.cluster import receiver
from rljob.cli.cluster.pod_program import PodProgram, as_command
from rljob.cli.cluster.temporary_pod import MOUNT
from rljob.core.errors import JobError, Reason, TransientError

SILENCE_SECONDS = 120
"""Long enough for a slow volume to store a file, and to read it back."""
AGAIN = "Run the command again"


class Sender:
    """Some files of a folder, with their digests as they were when it was made."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder = folder
        self._listing = {name: receiver.describe(folder / name) for name in names}
        self.size = sum(size for size, _ in self._listing.values())

    def send(self, enter: Sequence[str], location: str, progress: Callable[[int], None]) -> bool:
        """Store the files at `location`. False means that they were there already.

        `enter` is a command that runs its further arguments in a pod that mounts the claim.
        """
        arguments = path_in_pod(location, MOUNT), json.dumps(self._listing)
        command = [*enter, *as_command(receiver), *arguments]
        with contextlib.closing(PodProgram(command, _interrupted, SILENCE_SECONDS)) as program:
            if (answer := _answer(program, location)) == receiver.SEND:
                for chunk in self._chunks():
                    if not program.write(chunk):
                        break
                    progress(len(chunk))
                answer = _answer(program, location)
        return answer == receiver.STORED

    def _chunks(self) -> Iterator[bytes]:
        for name, (size, _) in self._listing.items():
            with (self._folder / name).open("rb") as file:
                while chunk := file.read(receiver.CHUNK_BYTES):
                    yield chunk
                if file.tell() != size:  # the receiver would wait for the rest
                    raise JobError(Reason.DAMAGED, f"{file.name} has changed meanwhile. {AGAIN}")


def _answer(program: PodProgram, location: str) -> bytes:
    """Read the receiver's next answer, and raise the error that it stands for, if any."""
    kind, length = receiver.ANSWER.unpack(program.read(receiver.ANSWER.size))
    match kind:
        case receiver.SEND | receiver.STORED | receiver.SAME:
            return bytes(kind)
        case receiver.TAKEN:
            message = f"{location} exists, and holds something else. Choose another folder"
            raise JobError(Reason.INVALID_OUTPUT, message)
        case receiver.DAMAGED:
            message = f"what arrived does not match the files' digests, and was discarded. {AGAIN}"
            raise JobError(Reason.DAMAGED, message)
        case receiver.FAILED:
            cause = program.read(length).decode(errors="replace")
            raise JobError(Reason.STORAGE_FAILING, f"cannot write {location}: {cause}")
    raise _interrupted("something else in the pod writes to the receiver's output")


def _interrupted(cause: str) -> TransientError:
    return TransientError(Reason.CLUSTER_ERROR, f"the upload broke off: {cause}. {AGAIN}")
