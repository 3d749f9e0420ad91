"""What a tracker is given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rljob.api.training import Trackers

Series = Literal["training", "evaluation"]
FinalState = Literal["Stopped", "Succeeded", "Failed"]
TITLES = {"wandb": "Wandb", "mlflow": "MLflow", "tensorboard": "TensorBoard"}
LIBRARIES = {"wandb": "wandb", "mlflow": "mlflow", "tensorboard": "tensorboardX"}
"""Each tracker's library, by its field in `output.trackers`, which also names our module."""


@dataclass(frozen=True)
class TrackedRun:
    """A run as trackers see it: one id in all attempts, a redacted spec, and two growing files."""

    id: str
    name: str
    started: float
    settings: Trackers
    spec: dict[str, Any]
    metrics: Path
    evaluations: Path
    scratch: Path


@dataclass(frozen=True)
class MetricPoint:
    step: int
    time: float
    """When the step was taken. One that is repeated after a resume is later than all before it."""
    values: dict[str, float]


@dataclass(frozen=True)
class TrackerFile:
    """A growing file that belongs in the run's storage, as the only one in its top folder."""

    file: Path
    name: str


def leaves(tree: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is not a mapping, with the keys that lead to it."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from (((key, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (key,), value
