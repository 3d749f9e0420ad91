"""The learner's process in the leader's pod: Ray's head, and the driver of the ranks."""

import logging
import signal
import threading
import time
from collections.abc import Callable

from rljob.api.spec import Spec
from rljob.core.process import abort, serve
from rljob.learner.distributed.driver import Driver
from rljob.learner.distributed.links import Rendezvous
from rljob.learner.results import RankLost
from rljob.ray.node import Node, NodeConfig

log = logging.getLogger("rljob.ray")


class RayLauncher:
    address: tuple[str, int]

    def open(self, place: NodeConfig) -> str:
        self._place, self._node = place, Node()
        self.address = place.host, 0
        self._head = self._node.start(place)
        return self._head

    def launch(self, spec: Spec, rendezvous: Rendezvous, lost: Callable[[RankLost], None]) -> None:
        import ray

        from rljob.ray import train

        place, trainer = self._place, spec.trainer
        ours = signal.getsignal(signal.SIGTERM)
        ray.init(
            self._head,
            log_to_driver=False,
            _node_ip_address=place.host,
            _temp_dir=str(place.folder),
        )
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit before the checkpoint is saved
        while ray.cluster_resources().get("CPU", 0) < trainer.ranks:
            time.sleep(0.2)

        def fit() -> None:
            try:
                train.fit(rendezvous, trainer.ranks, bool(trainer.gpus), place.folder / "train")
            except Exception as error:
                log.error("%s", error)
                lost(RankLost(f"Ray Train lost a rank: {_gist(error)}"))

        for work in (fit, lambda: lost(RankLost(self._node.watch()))):
            threading.Thread(target=work, daemon=True).start()


def _gist(error: Exception) -> str:
    """Ray Train's errors hold whole tracebacks, whose last line has the cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:500]


class RayDriver(Driver):
    def __init__(self, launcher: RayLauncher) -> None:
        super().__init__(launcher, on_loss=abort)
        self.open = launcher.open


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s learner %(levelname)s %(message)s")
    logging.getLogger("rljob").setLevel(logging.INFO)
    serve(RayDriver(RayLauncher()))
