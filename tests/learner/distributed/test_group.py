"""The driver's side of faults, with threads in place of ranks."""

import contextlib
import pickle
import queue
import socket
import threading
import time

import pytest

from rljob.api.errors import JobError
from rljob.api.workload import Trainer
from rljob.core.errors import Crash, TransientError
from rljob.core.processes.rpc import HEADER
from rljob.learner.distributed import group, links
from rljob.learner.distributed.group import RankGroup, RankLost
from rljob.learner.distributed.links import RankLink
from rljob.learner.distributed.rank import Rank

pytestmark = pytest.mark.timeout(120)


class Threads:
    """Each rank answers with what `behave(rank, link)` returns, or not at all if that is None."""

    host = "127.0.0.1"

    def __init__(self, behave=lambda rank, _link: (rank, None), before=lambda _rendezvous: None):
        self._behave, self._before = behave, before
        self.links, self.losses, self.ended = {}, queue.Queue(), queue.Queue()

    def group(self):
        return RankGroup(self, Trainer(replicas=2), self.losses.put)

    def launch(self, rendezvous, lost):
        self.lost = lost
        self._before(rendezvous)
        for rank in (0, 1):
            threading.Thread(target=self._serve, args=(rank, rendezvous), daemon=True).start()

    def _serve(self, rank, rendezvous):
        with contextlib.suppress(OSError):
            link = self.links[rank] = RankLink(dial(rendezvous), rendezvous.key, "rank")
            link.send(pickle.dumps((rank, f"pod-{rank}")))
            while link.receive():
                if reply := self._behave(rank, link):
                    link.send(pickle.dumps(reply))
        self.ended.put(rank)


def dial(rendezvous):
    return socket.create_connection(rendezvous.address)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(group, "CAUSE_SECONDS", 0.1)


def test_a_loss_between_calls_is_reported_at_once_and_ends_the_other_ranks():
    threads = Threads()
    ranks = threads.group()
    assert ranks.all(Rank.synchronize) == [0, 1]
    threads.links[1].close()
    assert str(threads.losses.get()) == "rank 1 of 2 (on pod-1) was lost: its connection closed"
    assert {threads.ended.get(), threads.ended.get()} == {0, 1}
    with pytest.raises(RankLost, match="rank 1"):
        ranks.one(Rank.files)
    assert threads.losses.empty()


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(monkeypatch):
    monkeypatch.setattr(links, "SILENT_SECONDS", 1.5)
    threads = Threads(lambda rank, _link: (time.sleep(2), None))
    ranks = threads.group()
    assert ranks.all(Rank.synchronize) == [None, None]
    with threads.links[0]._writing, pytest.raises(RankLost, match=r"rank 0 .* silent for 1.5 s"):
        ranks.all(Rank.synchronize)


def test_a_failure_is_named_without_waiting_for_the_other_ranks():
    threads = Threads(lambda rank, _link: (None, Crash(KeyError(7))) if rank else None)
    with pytest.raises(TransientError, match=r"^rank 1 of 2 \(on pod-1\) failed: KeyError: 7$"):
        threads.group().all(Rank.synchronize)
    assert {threads.ended.get(), threads.ended.get()} == {0, 1}
    assert threads.losses.empty()


def test_a_collective_that_fails_because_a_rank_died_is_not_taken_for_the_cause():
    def behave(rank, link):
        if rank == 0:
            link.send(pickle.dumps((None, Crash(RuntimeError("Connection closed by peer")))))
            threads.links[1].close()

    threads = Threads(behave)
    with pytest.raises(RankLost, match="rank 1"):
        threads.group().all(Rank.synchronize)


def test_after_a_job_error_only_the_rank_that_raised_it_is_asked_for_files():
    replies = [(None, JobError("OutOfMemory", "Too big.")), ("files", None)]
    ranks = Threads(lambda rank, _link: replies.pop(0) if rank else None).group()
    for _ in range(2):
        with pytest.raises(JobError, match=r"rank 1 of 2 \(on pod-1\): Too big."):
            ranks.all(Rank.synchronize)
    assert ranks.one(Rank.files) == "files"


def test_a_rank_that_never_starts_ends_the_wait():
    class Failing(Threads):
        def launch(self, _rendezvous, lost):
            threading.Timer(0.1, lost, [RankLost("no such image")]).start()

    with pytest.raises(RankLost, match="no such image"):
        Failing().group()


def test_a_rank_that_never_starts_and_is_never_reported_ends_it_too(monkeypatch):
    class Stuck(Threads):
        def launch(self, *_):
            pass

    monkeypatch.setattr(group, "JOIN_SECONDS", 0.2)
    with pytest.raises(RankLost, match=r"rank 0 of 2 did not start within 0\.2 s; 0 did"):
        Stuck().group()


def test_callers_without_the_key_neither_join_nor_hold_up_the_ranks(caplog):
    def strangers(rendezvous):
        _mute, wrong = (sockets.enter_context(dial(rendezvous)) for _ in range(2))
        hello = pickle.dumps((0, "stranger"))
        wrong.sendall(bytes(64) + HEADER.pack(len(hello)) + hello)

    with contextlib.ExitStack() as sockets:
        assert Threads(before=strangers).group().all(Rank.synchronize) == [0, 1]
        while "the rank has another key" not in caplog.text:
            time.sleep(0.01)
