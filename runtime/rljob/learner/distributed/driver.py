"""The learner's calls, spread over several ranks. Free of torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.api.wire import Probe
from rljob.core.types import PEAK_MEMORY, Datum, Update, Weights
from rljob.learner.backlog import Backlog
from rljob.learner.distributed.group import Launcher, RankGroup, RankLost
from rljob.learner.distributed.rank import Rank
from rljob.learner.weights.stored import read_start, write_files


class Driver:
    """A `Learner` of several ranks. It alone touches files: they may be on other machines."""

    def __init__(
        self, launcher: Launcher, on_loss: Callable[[RankLost], None] = lambda _: None
    ) -> None:
        """`on_loss` is called once, from another thread, whether or not a call is running."""
        self._launcher, self._on_loss = launcher, on_loss

    def start(self, spec: Spec, commit: str | None, checkpoint: Path | None) -> None:
        stored = read_start(spec.lora.init_from, checkpoint)
        if not hasattr(self, "_group"):
            self._group = RankGroup(self._launcher, spec, self._on_loss)
        group = self._group
        self._backlog = Backlog(spec.training, group.size)
        # Loading runs no collective, which would time out waiting for one rank's slow download.
        self._budget = min(group.all(Rank.load, spec, commit))
        if stored:
            group.one(Rank.restore, stored)
        group.all(Rank.synchronize)

    def verification(self, folder: Path) -> tuple[Probe, list[Weights]]:
        base, adapters = next(filter(None, self._group.all(Rank.verification)))
        return base, [adapter.write(folder) for adapter in adapters]

    def accumulate(self, data: list[Datum]) -> None:
        self._backlog.add(data)
        self._train(self._backlog.deal_full(self._budget))

    def update(self, training: Training, step: int, last: bool) -> Update:
        shares, weight = self._backlog.deal_rest(self._budget)
        self._train(shares)
        updates = self._group.all(Rank.update, training, step, last, weight)
        if peaks := [u.metrics[PEAK_MEMORY] for u in updates if PEAK_MEMORY in u.metrics]:
            return replace(updates[0], metrics=updates[0].metrics | {PEAK_MEMORY: max(peaks)})
        return updates[0]

    def export(self, folder: Path, check: list[int] | None) -> Weights:
        return next(filter(None, self._group.all(Rank.export, check))).write(folder)

    def save(self, folder: Path) -> None:
        write_files(folder, self._group.one(Rank.files))

    def _train(self, shares: list[list[Datum]]) -> None:
        if any(shares):
            self._budget = min(self._group.each(Rank.train, shares))
