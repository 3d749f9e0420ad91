"""The learner's process in the leader's pod: Ray's head, and the driver of the ranks."""

import logging
import signal
import threading
import time

from rljob.core.startup import configure_logging
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.group import OnLoss, RankLost
from rljob.learner.distributed.links import Rendezvous
from rljob.ray.node import Node, NodeConfig

log = logging.getLogger("rljob.ray")


class RayDriver(Driver):
    """A `Driver` that is its own `Launcher`: it has Ray Train start the ranks."""

    def __init__(self, config: NodeConfig) -> None:
        configure_logging("learner")
        self.host, self._folder, self._node = config.host, config.folder, Node(config)
        super().__init__(launcher=self)

    def head(self) -> str:
        """The address at which the workers' nodes join."""
        return self._node.head

    def launch(self, rendezvous: Rendezvous, lost: OnLoss) -> None:
        import ray

        from rljob.ray import internals, train

        ours = signal.getsignal(signal.SIGTERM)
        internals.connect(self._node.head, self.host, self._folder)
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit before the checkpoint is saved
        while ray.cluster_resources().get("CPU", 0) < rendezvous.size:
            time.sleep(0.2)

        def fit() -> None:
            try:
                train.fit(rendezvous, self._folder / "train")
            except Exception as error:
                log.error("%s", error)  # It holds whole tracebacks.
                last_line = (str(error).strip() or type(error).__name__).splitlines()[-1]
                lost(RankLost(f"Ray Train lost a rank: {last_line[:500]}"))

        for work in (fit, lambda: lost(RankLost(self._node.watch()))):
            threading.Thread(target=work, daemon=True).start()
