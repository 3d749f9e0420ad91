"""Starts the ranks with Ray Train. Import this only once the node has started."""

from pathlib import Path
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from rljob.learner.distributed import rank
from rljob.learner.distributed.links import Rendezvous
from rljob.ray.internals import lean_trainer


def fit(rendezvous: Rendezvous, folder: Path) -> None:
    """Run the ranks until one fails, and raise. Restarts are the operator's."""
    ranks = rendezvous.size
    lean_trainer()(
        lambda: _run_rank(rendezvous),
        scaling_config=ray.train.ScalingConfig(num_workers=ranks, resources_per_worker={"CPU": 1}),
        run_config=ray.train.RunConfig(
            name="ranks",
            storage_path=str(folder),
            failure_config=ray.train.FailureConfig(max_failures=0),
        ),
    ).fit()


def _run_rank(rendezvous: Rendezvous) -> None:
    context = ray.train.get_context()
    number, count = context.get_world_rank(), rendezvous.size

    def store(dist: Any) -> Any:
        if number:
            return dist.TCPStore(*broadcast_from_rank_zero(None), count)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        server = dist.TCPStore(host, 0, count, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((host, server.port))
        return server

    rank.serve(rendezvous, number, context.get_local_rank(), store)
