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
from rljob.core.child import abort, end_with_parent
from rljob.core.process import how_ended
from rljob.core.types import Learner
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.group import RankLost
from rljob.learner.distributed.links import Rendezvous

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
                preexec_fn=lambda: end_with_parent(signal.SIGKILL),
            )
            for _ in range(size)
        ]

        def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
            gpu = rank if spec.trainer.gpus else None
            child.communicate(pickle.dumps((rendezvous, rank, size, gpu, store_file)))
            lost(RankLost(f"rank {rank} of {size} was lost: {how_ended(child.returncode)}"))

        for rank, child in enumerate(processes):
            threading.Thread(target=watch, args=(rank, child), daemon=True).start()


def local_driver() -> Learner:
    return Driver(LocalLauncher(), on_loss=abort)
