"""One of several ranks: a learner that does what its driver says."""

import logging
import os
import queue
import socket
import threading
from typing import Any, NoReturn

import torch.distributed as dist

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.api.wire import Probe
from rljob.core.types import Sample
from rljob.learner.collectives import TorchCollectives
from rljob.learner.distributed.links import SILENT_SECONDS, RankLink, Rendezvous
from rljob.learner.learner import TorchLearner, prepare_process
from rljob.learner.results import Export, Update
from rljob.learner.weights.stored import StoredAdapter

log = logging.getLogger(__name__)


class Rank:
    """Each holds the whole adapter and optimiser, and makes the same update to them.

    Rank 0 gives the results. The others help it to run the model only if that is sharded.
    """

    def __init__(self) -> None:
        self._first = dist.get_rank() == 0

    def load(self, spec: Spec, commit: str | None) -> int:
        self._learner = TorchLearner(collectives=TorchCollectives())
        self._learner.load(spec, commit)
        self._runs_probes = self._first or spec.trainer.shard_model
        return self._learner.forward.budget

    def restore(self, stored: StoredAdapter) -> None:
        self._learner.restore(stored)

    def synchronize(self) -> None:
        self._learner.broadcast_state()
        # NCCL takes memory for a collective at its first use, and torch's cache may leave it none
        # after a pass. So the update's are used now, on nothing.
        self._learner.gradient.mean(0)

    def verification(self) -> tuple[Probe, list[Export]] | None:
        result = self._learner.verification() if self._runs_probes else None
        return result if self._first else None

    def train(self, samples: list[Sample]) -> int:
        self._learner.gradient.train(samples)
        return self._learner.forward.budget

    def update(self, training: Training, step: int, last: bool, trained: int) -> Update:
        return self._learner.apply(self._learner.gradient.mean(trained), training, step, last)

    def export(self, check: list[int] | None) -> Export | None:
        if self._first:
            return self._learner.export(check)
        if check and self._runs_probes:
            self._learner.probes.check(check)
        return None

    def files(self) -> dict[str, bytes]:
        return self._learner.files()


def serve(rendezvous: Rendezvous) -> NoReturn:
    """Answer the driver, and end this process when it goes away, even in the middle of a call.

    torch.distributed must be set up, and this thread's GPU chosen.
    """
    prepare_process(f"rank {dist.get_rank()}")
    sock = socket.create_connection((rendezvous.host, rendezvous.port), SILENT_SECONDS)
    link = RankLink(sock, rendezvous.key, "rank")
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(link.receive())
        except OSError:
            os._exit(0)
        except Exception:
            log.exception("Cannot read the driver's call")
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    link.send((dist.get_rank(), socket.gethostname()))
    rank = Rank()
    while True:
        reply = _answer(rank, *calls.get())
        try:
            link.send(reply)
        except OSError:
            os._exit(0)
        del reply  # It may be a whole checkpoint.


def _answer(rank: Rank, method: str, args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return getattr(rank, method)(*args), None
    except JobError as error:
        return None, error
    except Exception as error:
        log.exception("%s failed", method)
        return None, RuntimeError(" ".join(f"{type(error).__name__}: {error}".split()))
