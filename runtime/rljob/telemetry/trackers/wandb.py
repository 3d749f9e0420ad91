"""Sends a run to Weights & Biases. Its own step only grows, so ours is a column, and the axis."""

import os
from pathlib import Path

import wandb

from rljob.store.layout import WANDB
from rljob.telemetry.trackers.points import WARM_START, MetricPoint
from rljob.telemetry.trackers.tables import CompletionTable
from rljob.telemetry.trackers.worker import TABLE_NAME, FinalState, TrackedRun, Tracker, TrackerFile

PATIENCE_SECONDS = 20
SUPERVISED_STEP = f"{WARM_START}/step"


class WandbTracker(Tracker):
    def __init__(self, run: TrackedRun) -> None:
        assert run.settings.wandb
        for variable in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            os.environ.setdefault(variable, str(run.scratch))
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=run.settings.wandb.project,
            entity=run.settings.wandb.entity,
            name=run.settings.wandb.name or run.name,
            config=run.spec,
            allow_val_change=True,
            # What it would gather by itself is about this helper process, and not the trainer.
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
                init_timeout=PATIENCE_SECONDS,
            ),
        )
        self._run.define_metric("*", step_metric="step")
        self._supervised: set[str] = set()
        """The metrics whose axis is the warm start's step."""
        super().__init__(run, dict(self._run.summary))

    def file(self) -> TrackerFile | None:
        file = Path(self._run.settings.sync_file)  # `wandb sync` goes by its folder's name
        name = f"{WANDB}/{file.parent.name}/{file.name}"
        return TrackerFile(file, name) if self._run.offline else None

    def log(self, points: list[MetricPoint], mark: str) -> None:
        for point in points:
            self._run.log({self._axis(point): point.step, **point.values})
        # This is uploaded behind the rows, so the server never claims one that it lacks.
        self._run.summary[mark] = points[-1].time

    def log_table(self, table: CompletionTable, mark: str) -> None:
        if self._run.offline:  # `wandb sync` would miss the table's files, which are not kept
            return
        theirs = wandb.Table(list(table.columns), table.rows, allow_mixed_types=True)
        self._run.log({"step": table.step, TABLE_NAME: theirs})
        self._run.summary[mark] = table.time

    def check(self) -> None:
        """Raise if the server is down. The library itself keeps trying in silence, for days."""
        if not self._run.offline and not self._run.disabled:
            wandb.Api(timeout=PATIENCE_SECONDS)  # it presents the key to the server

    def close(self, ending: FinalState) -> None:
        if ending == "Stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "Succeeded"))

    def _axis(self, point: MetricPoint) -> str:
        """The column that a point's step goes in."""
        if not (names := {name for name in point.values if name.startswith(f"{WARM_START}/")}):
            return "step"
        for name in names - self._supervised:  # by name, as a pattern would compete with "*"
            self._run.define_metric(name, step_metric=SUPERVISED_STEP)
        self._supervised |= names
        return SUPERVISED_STEP
