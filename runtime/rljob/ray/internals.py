"""Every use of Ray that is not its public API. Check this file when Ray's version changes.

Importing it imports Ray, which reads its settings then: see `node.py`.
"""

import time
from pathlib import Path
from typing import Any

import ray
from ray._private import node, parameter

OBJECT_STORE_BYTES = 80 << 20
"""About the least that Ray allows. No data or weights pass through the store."""
NOT_NEEDED = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Callbacks that each cost a process. We use no Ray Data, and a cluster has one run."""


class LeanNode(node.Node):
    """A Ray node without the dashboard's process, which `ray start` and `ray.init` insist on."""

    def __init__(self, host: str, head: str | None, folder: Path, ranks: int) -> None:
        settings = parameter.RayParams(
            node_ip_address=host,
            gcs_address=head,
            temp_dir=str(folder),
            # A CPU stands for room for one rank. Looking for TPUs would ask a metadata server.
            num_cpus=ranks,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
        )
        super().__init__(settings, head=not head, shutdown_at_exit=False, ray_init_cluster=not head)
        self.head_address = str(self.gcs_address)

    def start_api_server(self, **_: Any) -> None:
        pass

    def wait_for_exit(self) -> str:
        while not (dead := self.dead_processes()):  # type: ignore[no-untyped-call]
            time.sleep(0.2)
        kind, process = dead[0]
        return f"Ray's {kind} ended with code {process.returncode}"


def connect(head: str, host: str, folder: Path) -> None:
    """Make this process a driver on the node that it has started."""
    ray.init(head, log_to_driver=False, _node_ip_address=host, _temp_dir=str(folder))


def lean_trainer() -> Any:
    """Ray Train's trainer class. TorchTrainer would import torch in the driver and controller."""
    # Only here, as a worker's node needs none of Ray Train's imports.
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class LeanTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [one for one in callbacks if type(one).__name__ not in NOT_NEEDED]

    return LeanTrainer
