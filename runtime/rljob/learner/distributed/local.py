"""The driver's process under `rljob run`, whose ranks are processes on this computer."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

from rljob.api.spec import Spec
from rljob.core import process
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.links import Rendezvous
from rljob.learner.results import RankLost

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class LocalLauncher:
    address = ("127.0.0.1", 0)

    def launch(self, spec: Spec, rendezvous: Rendezvous, lost: Callable[[RankLost], None]) -> None:
        size = spec.trainer.ranks
        # The ranks meet in a file, so no two runs can race for a port.
        store_file = f"{tempfile.mkdtemp(prefix='ranks-')}/store"
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob.learner.distributed.local_rank"],
                stdin=subprocess.PIPE,
                env=LOOPBACK | os.environ,
                preexec_fn=lambda: process.end_with_parent(signal.SIGKILL),
            )
            for _ in range(size)
        ]

        def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
            seat = (rank, size, bool(spec.trainer.gpus), store_file, rendezvous)
            child.communicate(pickle.dumps(seat))
            code = child.returncode
            how = f"exit code {code}" if code >= 0 else f"killed by {signal.Signals(-code).name}"
            lost(RankLost(f"rank {rank} of {size} was lost: {how}", rank))

        for rank, child in enumerate(processes):
            threading.Thread(target=watch, args=(rank, child), daemon=True).start()


if __name__ == "__main__":
    process.serve(Driver(LocalLauncher(), on_loss=process.abort))
