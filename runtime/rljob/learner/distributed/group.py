"""The driver's hold on its ranks: calls to them, and what happens when one fails. Free of torch."""

import contextlib
import logging
import pickle
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, Protocol

from rljob.api.spec import Spec
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError
from rljob.core.rpc import P, R, T, decode, encode
from rljob.learner.distributed.links import RankLink, Rendezvous
from rljob.learner.distributed.rank import Rank

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
"""From the end of the launch. Ranks join before they load the model."""
CAUSE_SECONDS = 2
"""How long the launcher gets to say why a rank's connection closed."""


class RankLost(TransientError):
    """A rank's process ended, fell silent or never came. The message names it, and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.RANK_LOST, message)


class Launcher(Protocol):
    """Makes the ranks' processes. Each calls `rank.serve`."""

    @property
    def address(self) -> tuple[str, int]:
        """Where the driver listens and the ranks reach it. Port 0 is any free one."""

    def launch(self, spec: Spec, rendezvous: Rendezvous, lost: Callable[[RankLost], None]) -> None:
        """Start them, and later call `lost`, from any thread, if one ends or never starts."""


class RankGroup:
    def __init__(self, launcher: Launcher, spec: Spec, on_loss: Callable[[RankLost], None]) -> None:
        self.size = spec.trainer.ranks
        self._on_loss = on_loss
        self._links: dict[int, RankLink] = {}
        self._hosts: dict[int, str] = {}
        self._replies: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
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
                    self._lose(RankLost(f"{late}; {len(self._links)} did"))
                if self._error:
                    raise self._error
                with contextlib.suppress(TimeoutError):
                    arguments = (listener.accept()[0], key)
                    threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def all(
        self, method: Callable[Concatenate[Rank, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call every rank. The first failure is raised at once."""
        return self._call_all([encode(method, *args, **kwargs)] * self.size)

    def each(self, method: Callable[[Rank, T], R], arguments: list[T]) -> list[R]:
        """Like `all`, with an argument of its own for each rank."""
        return self._call_all([encode(method, argument) for argument in arguments])

    def one(
        self, method: Callable[Concatenate[Rank, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call one rank, for what needs no other.

        This still works after a JobError, through the rank that raised it. The others may be
        waiting for it in a collective, for good.
        """
        rank = self._refusal[0] if self._refusal else 0
        result: R = self._call({rank: encode(method, *args, **kwargs)})[0]
        return result

    def _call_all(self, requests: list[bytes]) -> list[Any]:
        if self._refusal:
            raise self._refusal[1]
        return self._call(dict(enumerate(requests)))

    def _call(self, requests: dict[int, bytes]) -> list[Any]:
        if self._error:
            raise self._error
        for rank, request in requests.items():
            try:
                self._links[rank].send(request)
            except OSError:
                self._links[rank].close()  # Its thread reports the loss.
        results: dict[int, Any] = {}
        while len(results) < len(requests):
            rank, reply = self._replies.get()
            if self._error:
                raise self._error
            if rank in requests:
                try:
                    results[rank] = decode(reply)
                except ClassifiedError as error:
                    self._fail(rank, error)
        return [results[rank] for rank in requests]

    def _fail(self, rank: int, error: Exception) -> NoReturn:
        if isinstance(error, JobError):
            self._refusal = rank, JobError(error.reason, f"{self._name(rank)}: {error.message}")
            raise self._refusal[1]
        log.error("%s", *getattr(error, "__notes__", [error]))  # a crash's traceback
        # When a rank dies, the others' collectives fail. Its death is the cause to report.
        self._ended.wait(CAUSE_SECONDS + 1)
        self._end(TransientError(Reason.LEARNER_FAILED, f"{self._name(rank)} failed: {error}"))
        assert self._error
        raise self._error

    def _attend(self, sock: socket.socket, key: bytes) -> None:
        try:
            link = RankLink(sock, key, "driver")
            rank, self._hosts[rank] = pickle.loads(link.receive())
        except OSError as error:
            log.warning("Refused a connection: %s", error)
            return
        self._links[rank] = link
        try:
            while not self._error:
                self._replies.put((rank, link.receive()))
        except Exception as error:
            self._ended.wait(CAUSE_SECONDS)
            self._lose(RankLost(f"{self._name(rank)} was lost: {error}"))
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
        self._replies.put((-1, b""))
        for link in list(self._links.values()):
            link.close()
        return True

    def _name(self, rank: int) -> str:
        host = self._hosts[rank]
        return f"rank {rank} of {self.size}" + f" (on {host})" * (host != socket.gethostname())
