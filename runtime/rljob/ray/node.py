"""This pod's Ray node. Nothing may import Ray before `Node` has set its variables."""

import logging
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from rljob.core.errors import JobError, Reason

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
"""Quiet defaults, which a job's `env` may override."""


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
    """A running node. Its processes end with the thread that makes it: use the main one."""

    def __init__(self, config: NodeConfig) -> None:
        if not shutil.which("bash"):  # Ray would try for ever
            problem = "Ray starts its processes with bash, which the trainer's image does not have"
            raise JobError(Reason.INVALID_IMAGE, f"trainer.image: {problem}")
        secure = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": config.token}
        os.environ.update({**LOGGING, **os.environ, **LEAN, **OFFLINE, **secure})
        # Without this file, Ray's usage module asks three clouds' metadata servers where it runs.
        if not (bootstrap := Path.home() / "ray_bootstrap_config.yaml").exists():
            bootstrap.write_text("{}\n")
        from rljob.ray.internals import LeanNode

        logging.getLogger("ray").setLevel(os.environ["RAY_LOGGER_LEVEL"].upper())
        self._node = LeanNode(config.host, config.head, config.folder, config.ranks)
        self.head = self._node.head_address

    def watch(self) -> str:
        """Wait for one of the node's processes to end, and name it."""
        return self._node.wait_for_exit()
