"""Child processes of a local run, and their sockets."""

import asyncio
import contextlib
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rljob.core.processes.keeper import end_with_parent

ERROR_LINE = re.compile(r"\w+(?:Error|Exception): .+|\berror: .+|Value error, .+")
OPTIONAL_IMPORT = re.compile(
    r"Module \S+ was found but failed to import\nTraceback.*\n(?: .*\n)*"
    r"(?:.*Could not load libtorchcodec(?s:.*?)\[end of libtorchcodec loading traceback\])?.*"
)
"""What vLLM prints, with no log level, about a library that it can do without."""
SHARED_MEMORY = re.compile(r"/dev/shm/psm_\w+")


@dataclass(frozen=True)
class Program:
    """A command that runs with a log file, in a process group of its own."""

    command: Sequence[str]
    environment: Mapping[str, str]
    log: Path
    sockets: Sequence[socket.socket] = ()
    grace_seconds: float = 5

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.subprocess.Process]:
        """Run it during the block. Then it gets SIGTERM, and after its grace its group SIGKILL."""
        with self.log.open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *self.command,
                env=os.environ | dict(self.environment),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[sock.fileno() for sock in self.sockets],
                start_new_session=True,  # Ctrl-C is for us: we stop the processes in order
                preexec_fn=lambda: end_with_parent(signal.SIGTERM),
            )
        try:
            yield process
        finally:
            shared = _shared_memory(group=process.pid)
            try:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    process.terminate()
                    os.kill(process.pid, signal.SIGCONT)  # a stopped one would never see that
                    await asyncio.wait_for(process.wait(), self.grace_seconds)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                for file in shared:
                    file.unlink(missing_ok=True)
                await process.wait()

    def last_words(self) -> str:
        """The errors near the end of the log, else its last line."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 50_000))
            text = log.read().decode(errors="replace")
        lines = OPTIONAL_IMPORT.sub("", text).strip().splitlines()
        errors = ERROR_LINE.findall("\n".join(line for line in lines if " WARNING " not in line))
        words = list(dict.fromkeys(errors))[-3:] or lines[-1:]
        return f"{' / '.join(line[:400] for line in words)} (see {self.log})"


def _shared_memory(group: int) -> set[Path]:
    """The shared memory files of a process group. vLLM kills the process that would remove them."""
    files: set[Path] = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(folder.name)) == group:
                maps = (folder / "maps").read_text(errors="replace")
                files.update(map(Path, SHARED_MEMORY.findall(maps)))
    return files


def loopback() -> socket.socket:
    """A listening socket for a child to inherit, so that no two runs race for a port."""
    return socket.create_server(("127.0.0.1", 0))


def url(sock: socket.socket) -> str:
    return f"http://127.0.0.1:{sock.getsockname()[1]}"
