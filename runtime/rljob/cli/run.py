"""`rljob run`: the same manifest and the same processes, with no cluster."""

import asyncio
import contextlib
import fcntl
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rljob.api.errors import JobError
from rljob.api.manifest import load
from rljob.api.wire import Report
from rljob.concurrency import stop_on_signals
from rljob.coordinator.folder import METRICS
from rljob.local.runner import Runner

LOCK = ".lock"
SOCKET_ROOM = 60
"""A Unix socket's path has at most 107 bytes, and ours lie in the temporary folder."""


def run(manifest: Path, output: Path) -> None:
    job, output = load(manifest), output.absolute()
    logging.basicConfig(format="warning: %(message)s")
    short = None if len(tempfile.gettempdir()) < SOCKET_ROOM else "/tmp"

    async def train(scratch: Path) -> Report | None:
        runner = Runner(job.spec, manifest.absolute().parent, output, scratch)
        with _hold(output):
            print(f"Training {job.metadata.name} in {output}")
            chat = f"{runner.replicas[0].chat_url} (model `policy`, key {runner.chat_token})"
            print(f"OpenAI API while it runs: {chat}", flush=True)
            return await runner.run(stop_on_signals(), Lines(output / METRICS).show)

    with tempfile.TemporaryDirectory(prefix="rljob-", dir=short) as scratch:
        report = asyncio.run(train(Path(scratch)))
    if not report or report.state != "Succeeded":
        raise JobError("Stopped", "stopped; the same command resumes from the last checkpoint")
    print(f"Succeeded. The adapter is in {output / 'adapter'}")


@contextlib.contextmanager
def _hold(output: Path) -> Iterator[None]:
    """Take the folder for this run alone, and never one that holds something else."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in output.iterdir()} - {"lost+found"}
        if names and not names & {LOCK, "run.json"}:
            raise JobError("InvalidOutput", f"--output: {output} is not empty, and not a run")
        lock = (output / LOCK).open("w")
    except OSError as problem:
        raise JobError("InvalidOutput", f"--output: {problem}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError("InvalidOutput", f"--output: another run is using {output}") from None
        yield


class Lines:
    """Prints each step, result and notice once."""

    def __init__(self, metrics: Path) -> None:
        self._metrics = metrics
        self._attempt = self._offset = 0
        self._notice = ""
        self._said: set[str] = set()

    def show(self, report: Report) -> None:
        progress = report.progress
        if progress.step and self._metrics.exists():
            self._steps(report)
        news = [f"warning: {warning.message}" for warning in report.warnings] + [
            f"evaluation {result.name} at step {result.step}: reward {result.reward}, "
            f"pass@{result.k} {result.pass_at_k}"
            for result in progress.evaluation or ()
        ]
        for line in news:
            if line not in self._said:
                self._said.add(line)
                print(line, flush=True)
        notice = report.notice.message if report.notice and report.state != "Failed" else ""
        if notice and notice != self._notice:
            print(notice, flush=True)
        self._notice = notice

    def _steps(self, report: Report) -> None:
        resumed = report.attempt != self._attempt and report.attempt > 1
        if report.attempt != self._attempt:
            self._attempt, self._offset = report.attempt, 0
        with self._metrics.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        total = report.progress.progress.partition("/")[2]
        for step in map(json.loads, lines[-1:] if resumed else lines):
            print(
                f"step {step['step']:>{len(total)}}/{total}  reward {step['reward']:.3f}  "
                f"{step['tokensPerSecond']:,.0f} tokens/s  {step['stepSeconds']:.1f} s",
                flush=True,
            )
