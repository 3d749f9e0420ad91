"""The driver's process under `rljob run`, whose ranks are processes on this computer."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

from rljob import channel
from rljob.api.spec import Spec
from rljob.learner.driver import Driver
from rljob.learner.links import Invitation
from rljob.learner.results import RankLost

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class LocalLauncher:
    address = ("127.0.0.1", 0)

    def launch(self, spec: Spec, invitation: Invitation, lost: Callable[[RankLost], None]) -> None:
        size = spec.trainer.ranks
        # The ranks meet in a file, so no two runs can race for a port.
        meeting = f"{tempfile.mkdtemp(prefix='ranks-')}/store"
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "rljob.learner.local_rank"],
                stdin=subprocess.PIPE,
                env=LOOPBACK | os.environ,
                preexec_fn=lambda: channel.end_with_parent(signal.SIGKILL),
            )
            for _ in range(size)
        ]

        def watch(rank: int, process: subprocess.Popen[bytes]) -> None:
            seat = (rank, size, bool(spec.trainer.gpus), meeting, invitation)
            process.communicate(pickle.dumps(seat))
            code = process.returncode
            how = f"exit code {code}" if code >= 0 else f"killed by {signal.Signals(-code).name}"
            lost(RankLost(f"rank {rank} of {size} was lost: {how}", rank))

        for rank, process in enumerate(processes):
            threading.Thread(target=watch, args=(rank, process), daemon=True).start()


if __name__ == "__main__":
    channel.serve(Driver(LocalLauncher(), on_loss=channel.abort))
