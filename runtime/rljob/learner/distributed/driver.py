"""The learner's calls, spread over several ranks. Free of torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.api.wire import Probe
from rljob.core.types import Sample
from rljob.learner.backlog import Backlog
from rljob.learner.distributed.group import Launcher, RankGroup
from rljob.learner.results import PEAK_MEMORY, Export, RankLost, Update
from rljob.learner.weights.stored import read_start, write_files


class Driver:
    """It has `Learner`'s methods. It alone touches files: the ranks may be on other machines."""

    def __init__(
        self, launcher: Launcher, on_loss: Callable[[RankLost], None] = lambda _: None
    ) -> None:
        """`on_loss` is called once, from another thread, whether or not a call is running."""
        self._launcher, self._on_loss = launcher, on_loss

    def start(self, spec: Spec, commit: str | None, checkpoint: Path | None) -> None:
        stored = read_start(spec, checkpoint)
        if not hasattr(self, "_group"):
            self._group = RankGroup(self._launcher, spec, self._on_loss)
        group = self._group
        self._backlog = Backlog(spec, group.size)
        # Loading runs no collective, which would time out waiting for one rank's slow download.
        self._budget: int = min(group.all("load", spec, commit))
        if stored:
            group.one("restore", stored)
        group.all("synchronize")

    def verification(self) -> tuple[Probe, list[Export]]:
        return cast(tuple[Probe, list[Export]], self._group.all("verification")[0])

    def accumulate(self, samples: list[Sample]) -> None:
        self._backlog.add(samples)
        self._train(self._backlog.deal_full(self._budget))

    def update(self, training: Training, step: int, last: bool) -> Update:
        shares, trained = self._backlog.deal_rest(self._budget)
        self._train(shares)
        updates: list[Update] = self._group.all("update", training, step, last, trained)
        if peaks := [u.metrics[PEAK_MEMORY] for u in updates if PEAK_MEMORY in u.metrics]:
            return replace(updates[0], metrics=updates[0].metrics | {PEAK_MEMORY: max(peaks)})
        return updates[0]

    def export(self, check: list[int] | None) -> Export:
        return cast(Export, self._group.all("export", check)[0])

    def save(self, folder: Path) -> None:
        write_files(folder, self._group.one("files"))

    def _train(self, shares: list[list[Sample]]) -> None:
        if any(shares):
            self._budget = min(self._group.each("train", [(share,) for share in shares]))
