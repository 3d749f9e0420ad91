"""What a tracker is given, and what it must do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rljob.api.training import Trackers

Series = Literal["training", "evaluation"]
SERIES: tuple[Series, ...] = ("training", "evaluation")
FinalState = Literal["Stopped", "Succeeded", "Failed"]
TITLES = {"wandb": "Wandb", "mlflow": "MLflow", "tensorboard": "TensorBoard"}
LIBRARIES = {"wandb": "wandb", "mlflow": "mlflow", "tensorboard": "tensorboardX"}
"""By the name of the field in `output.trackers`, which is also that of our module."""


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same in all attempts."""
    name: str
    started: float
    settings: Trackers
    spec: dict[str, Any]
    """With its secrets masked."""
    metrics: Path
    evaluations: Path
    """These two grow by whole lines."""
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


class Tracker:
    """Making one opens the run, or continues it. After any error it is not used again."""

    copy: TrackerFile | None = None

    def newest(self, series: Series) -> float:
        """The time of the last point that it has already."""
        return 0

    def log(self, series: Series, points: list[MetricPoint]) -> None:
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the service is down, where `log` would not."""

    def close(self, ending: FinalState) -> None:
        """Return once all points have arrived."""


def leaves(tree: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value that is not a mapping, with the keys that lead to it."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from (((key, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (key,), value
