"""`rljob eval`: evaluates a checkpoint or a base model in a run of its own, and waits for it."""

import contextlib
import os
import re
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from rljob.api.manifest import GROUP
from rljob.api.spec import Spec
from rljob.api.status import EvaluationStatus, Status
from rljob.api.training import Checkpoint, Model
from rljob.api.wire import Report
from rljob.cli.look.wait import follow
from rljob.cli.selection import Selection, Shipment
from rljob.cli.sources import JobSource, RunSource, load_run
from rljob.cli.train import evaluation_spec, scores
from rljob.cli.train.launch import DefaultName, NewRun
from rljob.cli.train.origin import Origin, RunOrigin
from rljob.core.errors import JobError, Reason
from rljob.core.redact import public_name
from rljob.core.text import plain
from rljob.store.layout import EVALUATION_FILES
from rljob.task.data.files import SUFFIXES, suffix

COUNT_SECONDS = 10
SHIPPED = "held-out"
"""The folder among a job's files for a dataset that comes from this computer."""


@dataclass(frozen=True)
class EvalOptions:
    checkpoint: str | None
    dataset: str | None
    split: str | None
    verify: bool
    as_json: bool
    image: str | None


def evaluate(origin: Origin, options: EvalOptions, new: NewRun) -> None:
    start = _start(origin, options.checkpoint)
    default = DefaultName(origin.name, "eval")
    folder = new.folder(origin, default)
    source, added = _dataset(options.dataset, here=bool(folder))
    sets = evaluation_spec.held_out(start, source, options.split)
    if not sets:
        problem = f"{origin.name} has no held-out set. Name a file or a hub id with --dataset"
        raise JobError(Reason.INVALID_DATASET, problem)
    files = (one.source or "" for one in sets if options.split)
    if file := next((one for one in map(public_name, files) if suffix(one) in SUFFIXES), None):
        raise JobError(Reason.INVALID_DATASET, f"--split: {file} is one file, and has no splits")
    spec = evaluation_spec.derive(start, sets, verify=options.verify)
    model = new.spec(origin, spec, here=bool(folder)).model.name
    spec = _with_revision(origin, spec, model, options.checkpoint)
    spec = evaluation_spec.without_idle_teacher(new.spec(origin, spec, here=bool(folder)))

    if folder:
        code = origin.code_here(spec)
        with new.reserved(folder, default) as own:
            results = _run_here(spec, code, own, origin.project)
        name = min(os.path.relpath(own), str(own), key=len)
        command = ["rljob", "samples", name, "--evaluation"]
    else:
        job = new.submit(origin, spec, default, added)
        name, results = job.name, _wait_for(JobSource(job, origin.cluster, options.image), spec)
        command = ["kubectl", "rljob", "samples", name, "--evaluation", *origin.cluster.flags]
    is_base = not (spec.checkpoint.resume_from or spec.lora.init_from)
    found = scores.EvaluationSummary(
        name, origin.name, public_name(spec.model.name), is_base, spec.sync.verify, results
    )
    if options.as_json:
        print(found.to_json())
    else:
        found.print()
        print(f"See the samples with: {shlex.join(command)}")


def _start(origin: Origin, checkpoint: str | None) -> Spec:
    """The origin's spec, for a job that starts from the weights to evaluate."""
    if not re.fullmatch(r"newest|best|base|[0-9]{1,9}", checkpoint or "newest"):
        raise JobError(Reason.INVALID_CHECKPOINT, "--checkpoint takes newest, best, base or a step")
    spec = origin.spec
    if checkpoint == "base":
        lora = spec.lora.model_copy(update={"init_from": None})
        return spec.model_copy(update={"lora": lora, "checkpoint": Checkpoint()})
    if not isinstance(origin, RunOrigin):
        if checkpoint:
            message = "a manifest has no checkpoints. Name a run, or leave --checkpoint out"
            raise JobError(Reason.INVALID_CHECKPOINT, message)
        return spec
    try:
        return origin.resumed(checkpoint or "newest")
    except JobError as error:
        if checkpoint not in ("0", None) or error.reason == Reason.INVALID_RUN:
            raise
        raise JobError(
            error.reason, f"{error.message}. For its base model, use --checkpoint base"
        ) from None


def _with_revision(origin: Origin, spec: Spec, model: str, checkpoint: str | None) -> Spec:
    """Pin a run's base model to the commit that it used. Another `model` gets no revision of it."""
    if model != spec.model.name and not spec.checkpoint.resume_from:
        revision = Model(name=model).revision
    elif checkpoint == "base" and isinstance(origin, RunOrigin):
        revision = origin.commit() or spec.model.revision
    else:
        return spec
    return spec.model_copy(update={"model": spec.model.model_copy(update={"revision": revision})})


def _dataset(given: str | None, *, here: bool) -> tuple[str | None, Shipment]:
    """How the job is to name `--dataset`, and the files that must be shipped for that."""
    if given is None or "://" in given:
        return given, Shipment()
    if not given:
        raise JobError(
            Reason.INVALID_DATASET, "--dataset needs a file, a folder, a URL or a hub id"
        )
    if not (path := Path(given).expanduser().absolute()).exists():
        return given, Shipment()  # the hub's, the pods', or among the job's own files
    if here:
        return str(path), Shipment()
    source = f"{SHIPPED}/{path.resolve().name if path.is_dir() else path.name}"
    if path.is_file():
        return source, Shipment({source: path})
    if not (rows := Selection(path, "", [], is_data=True)).files:
        raise JobError(Reason.INVALID_DATASET, f"--dataset: {given} has no file to ship")
    return source, rows.under(source)


def _run_here(spec: Spec, code: Path, folder: Path, project: Path | None) -> list[EvaluationStatus]:
    from rljob.core.concurrency import stop_on_signals
    from rljob.local.job import LocalJob

    job, progress = LocalJob(spec, code, folder, project), EvaluationProgress()
    print(f"Evaluating in {folder}", file=sys.stderr)
    report = job.run(lambda runner: runner.run(stop_on_signals(), progress.show_report))
    if not report or report.state != "Succeeded":
        raise JobError(Reason.STOPPED, "the evaluation was stopped")
    return _stored(RunSource(folder.name, str(folder)))


def _wait_for(source: JobSource, spec: Spec) -> list[EvaluationStatus]:
    print(f"rljob.{GROUP}/{source.name} created. It goes on if you stop waiting", file=sys.stderr)
    progress = EvaluationProgress()
    with contextlib.closing(source):
        for status, outage in follow(source):
            if outage:
                progress.show(f"Trying again: {outage}")
            else:
                progress.show_status(status)
        results = status.evaluation or []
        # A trainer's last report has little room, and may leave some out.
        is_whole = len(results) == len(spec.held_out) and all(one.rewards for one in results)
        return results if is_whole else _stored(source)


def _stored(source: RunSource) -> list[EvaluationStatus]:
    return load_run(source, EVALUATION_FILES).evaluations


class EvaluationProgress:
    """Says on standard error how far the evaluation is. A count is shown only now and then."""

    def __init__(self) -> None:
        self._last, self._shown_at = "", 0.0
        self._warned: set[str] = set()

    def show_status(self, status: Status) -> None:
        if status.message and not status.finished:
            self.show(f"{status.phase}: {status.message}")

    def show(self, state: str) -> None:
        is_news = re.sub(r"\d+", "", state) != re.sub(r"\d+", "", self._last)
        if is_news or (state != self._last and time.monotonic() > self._shown_at + COUNT_SECONDS):
            self._last, self._shown_at = state, time.monotonic()
            print(plain(state), file=sys.stderr)

    def show_report(self, report: Report) -> None:
        for warning in report.warnings:
            if warning.message not in self._warned:
                self._warned.add(warning.message)
                print(plain(f"warning: {warning.message}"), file=sys.stderr)
        self.show_status(report.to_status())
