"""Starts ranks on this computer, for `rljob run`."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading

from rljob.core.processes.keeper import end_with_parent
from rljob.core.processes.process import how_ended
from rljob.learner.distributed.group import OnLoss, RankLost
from rljob.learner.distributed.links import Rendezvous

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class LocalLauncher:
    host = "127.0.0.1"

    def launch(self, rendezvous: Rendezvous, lost: OnLoss) -> None:
        size = rendezvous.size
        # The ranks meet in a file, so no two runs can race for a port.
        store_file = f"{tempfile.mkdtemp(prefix='ranks-')}/store"

        def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
            child.communicate(pickle.dumps((rendezvous, rank, store_file)))
            lost(RankLost(f"rank {rank} of {size} was lost: {how_ended(child.returncode)}"))

        children = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob.learner.distributed.local_rank"],
                stdin=subprocess.PIPE,
                env=LOOPBACK | os.environ,
                preexec_fn=lambda: end_with_parent(signal.SIGKILL),
            )
            for _ in range(size)
        ]
        for rank, child in enumerate(children):
            threading.Thread(target=watch, args=(rank, child), daemon=True).start()
