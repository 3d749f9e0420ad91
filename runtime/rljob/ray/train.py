"""Starts the ranks with Ray Train. Import this only once the node has started."""

from pathlib import Path
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from rljob.core.imports import uncollected
from rljob.learner.distributed.links import Rendezvous

NOT_NEEDED = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Each costs a process. We use no Ray Data, and this cluster ends with its one run."""


class RankTrainer(DataParallelTrainer):
    """TorchTrainer would also import torch in the driver and in Ray Train's controller."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ not in NOT_NEEDED]


def fit(rendezvous: Rendezvous, ranks: int, on_gpus: bool, folder: Path) -> None:
    """Ends only by raising, when a rank has failed. Restarts are the operator's."""
    RankTrainer(
        lambda: _run_rank(rendezvous, on_gpus),
        scaling_config=ray.train.ScalingConfig(num_workers=ranks, resources_per_worker={"CPU": 1}),
        run_config=ray.train.RunConfig(
            name="ranks",
            storage_path=str(folder),
            failure_config=ray.train.FailureConfig(max_failures=0),
        ),
    ).fit()


def _run_rank(rendezvous: Rendezvous, on_gpus: bool) -> None:
    with uncollected():
        import torch
        import torch.distributed as dist
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        from rljob.learner.distributed import rank

    context = ray.train.get_context()
    number, count = context.get_world_rank(), context.get_world_size()
    device = None
    if on_gpus and torch.cuda.is_available():  # If it is not, loading the model says so.
        device = torch.device("cuda", context.get_local_rank())
        torch.cuda.set_device(device)
    if number == 0:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        store = TCPStore(host, 0, count, is_master=True, wait_for_workers=False)
        broadcast_from_rank_zero((host, store.port))
    else:
        host, port = broadcast_from_rank_zero(None)
        store = TCPStore(host, port, count)
    backend = "nccl" if device else "gloo"
    dist.init_process_group(backend, store=store, rank=number, world_size=count, device_id=device)
    rank.serve(rendezvous)
