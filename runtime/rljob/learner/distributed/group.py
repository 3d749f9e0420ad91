"""The driver's hold on its ranks: calls to them, and what happens when one fails. Free of torch."""

import contextlib
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Protocol

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.learner.distributed.links import RankLink, Rendezvous
from rljob.learner.results import RankLost

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
"""From the end of the launch. Ranks join before they load the model."""
CAUSE_SECONDS = 2
"""How long the launcher gets to say why a rank's connection closed."""


class Launcher(Protocol):
    """Makes the ranks' processes. Each joins torch.distributed, and then calls `rank.serve`."""

    @property
    def address(self) -> tuple[str, int]:
        """Where the driver listens and the ranks reach it. Port 0 is any free one."""

    def launch(self, spec: Spec, rendezvous: Rendezvous, lost: Callable[[RankLost], None]) -> None:
        """Start them, and later call `lost`, from any thread, if one ends or never starts."""


class RankFailed(Exception):
    """A call raised in a rank, and not a JobError. The message names both, in one line."""


class RankGroup:
    def __init__(self, launcher: Launcher, spec: Spec, on_loss: Callable[[RankLost], None]) -> None:
        self.size = spec.trainer.ranks
        self._on_loss = on_loss
        self._links: dict[int, RankLink] = {}
        self._hosts: dict[int, str] = {}
        self._replies: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()
        self._ending, self._ended = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        self._refusal: tuple[int, JobError] | None = None

        host, key = launcher.address[0], secrets.token_bytes(32)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server(
            launcher.address, family=family, backlog=self.size + 8
        ) as listener:
            launcher.launch(spec, Rendezvous(host, listener.getsockname()[1], key), self._lose)
            listener.settimeout(0.1)
            deadline = time.monotonic() + JOIN_SECONDS
            while absent := [rank for rank in range(self.size) if rank not in self._links]:
                if time.monotonic() > deadline:
                    late = f"rank {absent[0]} of {self.size} did not start within {JOIN_SECONDS} s"
                    self._lose(RankLost(f"{late}; {len(self._links)} did", absent[0]))
                if self._error:
                    raise self._error
                with contextlib.suppress(TimeoutError):
                    arguments = (listener.accept()[0], key)
                    threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def all(self, method: str, *args: Any) -> list[Any]:
        return self.each(method, [args] * self.size)

    def each(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call every rank with arguments of its own. The first failure is raised at once."""
        if self._refusal:
            raise self._refusal[1]
        return self._call(method, dict(enumerate(arguments)))

    def one(self, method: str, *args: Any) -> Any:
        """For what needs no other rank. This still works after a JobError, through the rank that
        raised it: the others may be waiting for it in a collective, for good."""
        return self._call(method, {self._refusal[0] if self._refusal else 0: args})[0]

    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        if self._error:
            raise self._error
        for rank, args in arguments.items():
            try:
                self._links[rank].send((method, args))
            except OSError:
                self._links[rank].close()  # Its thread reports the loss.
        results: dict[int, Any] = {}
        while len(results) < len(arguments):
            rank, result, error = self._replies.get()
            if self._error:
                raise self._error
            if rank in arguments:
                results[rank] = self._fail(rank, error) if error else result
        return [results[rank] for rank in arguments]

    def _fail(self, rank: int, error: Exception) -> NoReturn:
        if isinstance(error, JobError):
            self._refusal = rank, JobError(error.reason, f"{self._name(rank)}: {error.message}")
            raise self._refusal[1]
        # When a rank dies, the others' collectives fail. Its death is the cause to report.
        self._ended.wait(CAUSE_SECONDS + 1)
        self._end(RankFailed(f"{self._name(rank)} failed: {error}"))
        assert self._error
        raise self._error

    def _attend(self, sock: socket.socket, key: bytes) -> None:
        try:
            link = RankLink(sock, key, "driver")
            rank, self._hosts[rank] = link.receive()
        except OSError as error:
            log.warning("Refused a connection: %s", error)
            return
        self._links[rank] = link
        try:
            while not self._error:
                self._replies.put((rank, *link.receive()))
        except Exception as error:
            self._ended.wait(CAUSE_SECONDS)
            self._lose(RankLost(f"{self._name(rank)} was lost: {error}", rank))
        finally:
            link.close()

    def _lose(self, loss: RankLost) -> None:
        if self._end(loss):
            self._on_loss(loss)

    def _end(self, error: Exception) -> bool:
        """Say whether this is the first cause. A rank exits as soon as its link closes."""
        with self._ending:
            if self._error:
                return False
            self._error = error
        self._ended.set()
        self._replies.put((-1, None, None))
        for link in list(self._links.values()):
            link.close()
        return True

    def _name(self, rank: int) -> str:
        host = self._hosts[rank]
        return f"rank {rank} of {self.size}" + f" (on {host})" * (host != socket.gethostname())
