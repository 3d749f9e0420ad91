"""The socket between the driver and a rank. Free of torch."""

import contextlib
import hmac
import secrets
import socket
import threading
from dataclasses import dataclass, field
from typing import Literal

from rljob.core.processes.rpc import HEADER

SILENT_SECONDS = 60.0
"""The silence after which a peer counts as frozen or cut off, as both ends send heartbeats.
A rank that is stuck on its GPU still sends them: the others' NCCL timeout ends that."""
NONCE_BYTES = 32


@dataclass(frozen=True)
class Rendezvous:
    """All that a rank needs to join its driver."""

    address: tuple[str, int]
    size: int
    on_gpus: bool
    key: bytes = field(repr=False)


def listen(host: str, port: int, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=backlog)


class RankLink:
    """Carries messages once both ends have proved that they have the key. Faults are OSErrors."""

    def __init__(self, sock: socket.socket, key: bytes, end: Literal["driver", "rank"]) -> None:
        sock.settimeout(SILENT_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock, self._reader, self._writer = sock, sock.makefile("rb"), sock.makefile("wb")
        self._writing, self._closed = threading.Lock(), threading.Event()
        try:
            self._authenticate(key, end, "rank" if end == "driver" else "driver")
        except OSError:
            self.close()
            raise
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _authenticate(self, key: bytes, ours: str, theirs: str) -> None:
        challenge = secrets.token_bytes(NONCE_BYTES)
        self._write(challenge)
        self._write(hmac.digest(key, ours.encode() + self._read(NONCE_BYTES), "sha256"))
        expected = hmac.digest(key, theirs.encode() + challenge, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise PermissionError(f"the {theirs} has another key")

    def send(self, data: bytes) -> None:
        self._write(HEADER.pack(len(data)), data)

    def receive(self) -> bytes:
        """Wait for a message. Some thread must always do so, or the other end's writes stall."""
        while not (size := HEADER.unpack(self._read(HEADER.size))[0]):
            pass
        return self._read(size)

    def close(self) -> None:
        """Close the socket, which wakes any thread that is sending or receiving."""
        self._closed.set()
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()

    def _send_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed.wait(SILENT_SECONDS / 12):
                self._write(HEADER.pack(0))

    def _write(self, *parts: bytes) -> None:
        with self._writing:
            self._writer.writelines(parts)
            self._writer.flush()

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except TimeoutError:
            raise TimeoutError(f"it has been silent for {SILENT_SECONDS:g} seconds") from None
        if len(data) < size:
            raise ConnectionError("its connection closed")
        return data
