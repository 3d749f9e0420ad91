"""This pod's Ray node. Nothing may import Ray before `start` has put it in order."""

import logging
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rljob.api.errors import JobError
from rljob.core.process import serve

OBJECT_STORE_BYTES = 80 << 20
"""About Ray's least. Samples and weights do not pass through it."""
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Despite the name: else helpers learn their address by a UDP connect to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
LEAN = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # the kubelet enforces the limit, and says that it did
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    # Each rank sees all of its pod's GPUs, as NCCL wants, and takes the one of its local rank.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
LOGGING = {
    "RAY_LOG_TO_STDERR": "1",
    "RAY_BACKEND_LOG_LEVEL": "error",
    "RAY_LOGGER_LEVEL": "warning",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
}
"""Defaults only: a job's `env` may ask for more."""


@dataclass(frozen=True)
class NodeConfig:
    host: str
    """The pod's IP address."""
    folder: Path
    ranks: int
    """How many run in this pod."""
    token: str = field(repr=False)
    head: str | None = None
    """The address of the head, unless this node is the head."""


class Node:
    """Its processes end with the thread that starts them, which must be the main one."""

    def start(self, place: NodeConfig) -> str:
        """Returns the head's address."""
        if not shutil.which("bash"):  # Ray would try for ever
            problem = "Ray starts its processes with bash, which the trainer's image does not have"
            raise JobError("InvalidImage", f"trainer.image: {problem}")
        secure = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": place.token}
        os.environ.update({**LOGGING, **os.environ, **LEAN, **OFFLINE, **secure})
        # Without this file, Ray's usage module asks three clouds' metadata servers where it runs.
        if not (bootstrap := Path.home() / "ray_bootstrap_config.yaml").exists():
            bootstrap.write_text("{}\n")
        self._node = _start(place)
        return str(self._node.gcs_address)

    def watch(self) -> str:
        """Wait for one of the node's processes to end, and name it."""
        while not (dead := self._node.dead_processes()):
            time.sleep(0.2)
        kind, process = dead[0]
        return f"Ray's {kind} ended with code {process.returncode}"


def _start(place: NodeConfig) -> Any:
    # `ray start` and `ray.init` both insist on the process that holds the usage module.
    from ray._private import node, parameter

    class WithoutDashboard(node.Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    logging.getLogger("ray").setLevel(os.environ["RAY_LOGGER_LEVEL"].upper())
    settings = parameter.RayParams(
        node_ip_address=place.host,
        gcs_address=place.head,
        temp_dir=str(place.folder),
        # A CPU stands for room for one rank. Looking for TPUs would ask a metadata server.
        num_cpus=place.ranks,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    head = place.head is None
    return WithoutDashboard(settings, head=head, shutdown_at_exit=False, ray_init_cluster=head)


if __name__ == "__main__":
    serve(Node())
