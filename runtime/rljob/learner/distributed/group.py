"""The driver's side of its ranks: calls to them, and their failures. Free of torch."""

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

from rljob.api.workload import Trainer
from rljob.core.errors import ClassifiedError, JobError, Reason, TransientError
from rljob.core.processes.rpc import P, R, T, decode, encode
from rljob.learner.distributed.links import RankLink, Rendezvous, listen
from rljob.learner.distributed.rank import Rank

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
"""How long launched ranks get to connect. They load the model afterwards."""
CAUSE_SECONDS = 2
"""How long the launcher gets to say why a rank's connection closed."""


class RankLost(TransientError):
    """A rank's process ended, fell silent or never came."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.RANK_LOST, message)


OnLoss = Callable[[RankLost], None]
"""Told of a lost rank, from any thread, whether or not a call is running."""


class Launcher(Protocol):
    """Starts the ranks' processes, each of which calls `rank.serve`."""

    host: str
    """Where the ranks reach the driver."""

    def launch(self, rendezvous: Rendezvous, lost: OnLoss) -> None: ...


class RankGroup:
    """Launches the ranks and calls them. The first one that is lost or crashes ends them all."""

    def __init__(self, launcher: Launcher, trainer: Trainer, on_loss: OnLoss) -> None:
        self.size = trainer.ranks
        self._on_loss = on_loss
        self._links: dict[int, RankLink] = {}
        self._names: dict[int, str] = {}
        self._replies: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._ending, self._ended = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        self._refusal: tuple[int, JobError] | None = None

        key = secrets.token_bytes(32)
        with listen(launcher.host, 0, backlog=self.size + 8) as listener:
            address = launcher.host, listener.getsockname()[1]
            launcher.launch(Rendezvous(address, self.size, bool(trainer.gpus), key), self._lose)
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
                    threading.Thread(target=self._read_replies, args=arguments, daemon=True).start()

    def all(
        self, method: Callable[Concatenate[Rank, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call every rank. The first failure is raised at once."""
        return self._call(dict.fromkeys(range(self.size), encode(method, *args, **kwargs)))

    def each(self, method: Callable[[Rank, T], R], arguments: list[T]) -> list[R]:
        """Call every rank, each with its own argument."""
        return self._call({rank: encode(method, own) for rank, own in enumerate(arguments)})

    def one(
        self, method: Callable[Concatenate[Rank, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call one rank: the first, or the one that has raised a JobError.

        After such an error, the others may be waiting for it in a collective, for good.
        """
        rank = self._refusal[0] if self._refusal else 0
        result: R = self._call({rank: encode(method, *args, **kwargs)})[0]
        return result

    def _call(self, requests: dict[int, bytes]) -> list[Any]:
        if self._refusal and len(requests) > 1:
            raise self._refusal[1]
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
        name = self._names[rank]
        if isinstance(error, JobError):
            self._refusal = rank, JobError(error.reason, f"{name}: {error.message}")
            raise self._refusal[1]
        log.error("%s", *getattr(error, "__notes__", [error]))  # a crash's traceback
        # When a rank dies, the others' collectives fail. Its death is the cause to report.
        self._ended.wait(CAUSE_SECONDS + 1)
        raise self._end(TransientError(Reason.LEARNER_FAILED, f"{name} failed: {error}"))

    def _read_replies(self, sock: socket.socket, key: bytes) -> None:
        try:
            link = RankLink(sock, key, "driver")
            rank, host = pickle.loads(link.receive())
        except OSError as error:
            log.warning("Refused a connection: %s", error)
            return
        where = "" if host == socket.gethostname() else f" (on {host})"
        self._names[rank], self._links[rank] = f"rank {rank} of {self.size}{where}", link
        try:
            while not self._error:
                self._replies.put((rank, link.receive()))
        except Exception as error:
            self._ended.wait(CAUSE_SECONDS)
            self._lose(RankLost(f"{self._names[rank]} was lost: {error}"))
        finally:
            link.close()

    def _lose(self, loss: RankLost) -> None:
        if self._end(loss) is loss:
            self._on_loss(loss)

    def _end(self, error: Exception) -> Exception:
        """End the ranks by closing their links, and return the first cause."""
        with self._ending:
            self._error = self._error or error
        self._ended.set()
        self._replies.put((-1, b""))
        for link in list(self._links.values()):
            link.close()
        return self._error
