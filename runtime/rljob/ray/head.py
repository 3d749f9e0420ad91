"""The learner's process in the leader's pod: Ray's head, and the driver of the ranks."""

import logging
import signal
import threading
import time
from collections.abc import Callable

from rljob.api.spec import Spec
from rljob.core.child import abort
from rljob.core.startup import configure_logging
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.group import RankLost
from rljob.learner.distributed.links import Rendezvous
from rljob.ray.node import Node, NodeConfig

log = logging.getLogger("rljob.ray")


class RayLauncher:
    """A `Launcher` that has Ray Train start the ranks, on the cluster whose head it is."""

    def __init__(self, config: NodeConfig) -> None:
        self._config, self.node = config, Node(config)
        self.address = config.host, 0

    def launch(self, spec: Spec, rendezvous: Rendezvous, lost: Callable[[RankLost], None]) -> None:
        import ray

        from rljob.ray import internals, train

        config, trainer = self._config, spec.trainer
        ours = signal.getsignal(signal.SIGTERM)
        internals.connect(self.node.head, config.host, config.folder)
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit before the checkpoint is saved
        while ray.cluster_resources().get("CPU", 0) < trainer.ranks:
            time.sleep(0.2)

        def fit() -> None:
            try:
                train.fit(rendezvous, trainer.ranks, bool(trainer.gpus), config.folder / "train")
            except Exception as error:
                log.error("%s", error)
                lost(RankLost(f"Ray Train lost a rank: {_gist(error)}"))

        for work in (fit, lambda: lost(RankLost(self.node.watch()))):
            threading.Thread(target=work, daemon=True).start()


def _gist(error: Exception) -> str:
    """The last line of one of Ray Train's errors, which hold whole tracebacks."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:500]


class RayDriver(Driver):
    def __init__(self, config: NodeConfig) -> None:
        configure_logging("learner")
        super().__init__(launcher := RayLauncher(config), on_loss=abort)
        self._head = launcher.node.head

    def head(self) -> str:
        """The address at which the workers' nodes join."""
        return self._head
