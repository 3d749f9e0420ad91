"""What a page holds of one run. It is small, however long the run was."""

import dataclasses
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from rljob.api.status import Status
from rljob.core.text import plain
from rljob.store.layout import (
    EVALUATION,
    METRICS,
    RECIPE,
    SPEC,
    WARM_START,
    evaluation_file,
    is_evaluation_file,
    step_of,
)
from rljob.store.reader import FolderReader
from rljob.store.samples import KeptSamples
from rljob.view import charts, facts
from rljob.view.comparison import LAST_STEPS, ComparedRun
from rljob.view.report.curves import PageChart, thinned
from rljob.view.report.selection import SampleSelection, evenly
from rljob.view.run import History, Run

SAMPLE_BYTES, POINTS, EVALUATIONS = 12 << 20, 200_000, 2000
"""What the runs of a page share."""
MOST_EVALUATIONS = 500
"""Of one run."""
SUMMARY = {
    "Reward": "reward",
    "Teacher KL": "teacherKL",
    "Entropy": "entropy",
    "Length": "completionLength",
}


@dataclass(frozen=True)
class ReportFiles:
    """What is read of a run's folder."""

    files: dict[str, bytes]
    samples: SampleSelection
    evaluations_left_out: int = 0

    @classmethod
    def read(cls, folder: FolderReader, status: Status, runs: int) -> Self:
        """`runs` is how many share the page."""
        wanted = [warning.step for warning in status.warnings or ()]
        if status.checkpoint and status.checkpoint.best_step is not None:
            wanted.append(status.checkpoint.best_step)
        names = folder.stamps(EVALUATION)
        steps = sorted(
            step_of(one) or 0 for one in names if is_evaluation_file(f"{EVALUATION}/{one}")
        )
        chosen = evenly(steps, min(MOST_EVALUATIONS, max(2, EVALUATIONS // runs)), wanted)
        paths = (SPEC, RECIPE, METRICS, WARM_START, *map(evaluation_file, chosen))
        files = {path: content for path in paths if (content := folder.read(path)) is not None}
        samples = SampleSelection.read(KeptSamples(folder), SAMPLE_BYTES // runs, wanted)
        return cls(files, samples, len(steps) - len(chosen))


@dataclass(frozen=True)
class RunDigest:
    run: Run
    """Without its steps."""
    headline: str
    facts: dict[str, str]
    recent: dict[str, float]
    """The mean of some columns over the last few steps, by label."""
    topics: list[str]
    charts: list[PageChart]
    samples: SampleSelection
    evaluations_left_out: int

    @classmethod
    def of(cls, run: Run, samples: SampleSelection, left_out: int = 0, runs: int = 1) -> Self:
        """`left_out` is how many evaluations the run has besides, and `runs` share the page."""
        topics = charts.everything(run)
        recent = {label: run.metrics[name].values[-LAST_STEPS:] for label, name in SUMMARY.items()}
        return cls(
            run=dataclasses.replace(run, steps=[], warm_start=[], history=History()),
            headline=facts.headline(run),
            facts=facts.facts(run),
            recent={label: fmean(values) for label, values in recent.items() if values},
            topics=list(topics),
            charts=thinned(topics, POINTS // runs),
            samples=samples,
            evaluations_left_out=left_out,
        )

    @classmethod
    def load(cls, name: str, status: Status, read: ReportFiles, runs: int) -> Self:
        run = ComparedRun.load(name, read.files, status)
        return cls.of(run, read.samples, read.evaluations_left_out, runs)

    def for_script(self) -> dict[str, Any]:
        warnings = self.run.status.warnings or ()
        return {
            "name": plain(self.run.name),
            "warnings": [{"reason": plain(one.reason), "step": one.step} for one in warnings],
            "groups": [group | {"source": self._source(group)} for group in self.samples.groups],
        }

    def _source(self, group: dict[str, Any]) -> str:
        """Where a group's row is from. Runs have the same prompt in a row only if this is equal."""
        spec, name = self.run.spec, group["evaluation"] or group["dataset"]
        data = spec.get("dataset") or {}
        sets = (spec.get("evaluation") or {}).get("datasets") if group["evaluation"] else None
        data = data | next(
            (one for one in sets or data.get("mix") or () if one["name"] == name), {}
        )
        place = [data.get(key) for key in ("source", "config", "split")]
        return ascii([group["evaluation"], group["dataset"], *place])
