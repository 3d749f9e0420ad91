"""Runs the coordinator, and says how it ended."""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

from rljob.api.errors import EXIT_PERMANENT, EXIT_STOPPED, EXIT_WORKER_LOST, JobError
from rljob.api.group import GROUP_TOKEN_VARIABLE
from rljob.api.status import Phase, Status
from rljob.api.wire import COORDINATOR_PORT, Notice, Report, Settings
from rljob.coordinator import server
from rljob.coordinator.attempt import Attempt, AttemptOptions
from rljob.coordinator.context import Context, Superseded
from rljob.core import serving
from rljob.core.concurrency import race, stop_on_signals, whole_in_thread
from rljob.core.process import Child, ChildDied, ChildError
from rljob.learner.results import RankLost
from rljob.ray.leader import Leader, PodLeft, PodLost
from rljob.task.task import Task
from rljob.telemetry.recorder import CHECKPOINT_FAILED

log = logging.getLogger(__name__)
TERMINATION_BYTES = 4096
STATUS_SECONDS = 5


async def run(
    attempt: Attempt,
    sock: socket.socket,
    token: str,
    stop: asyncio.Event,
    leader: Leader | None = None,
) -> tuple[int, Report]:
    """Return the exit code and the last report."""
    monitor = attempt.monitor

    def failed(code: int, reason: str, message: str) -> tuple[int, Report]:
        log.error("%s: %s", reason, message)
        return code, monitor.final_report("Failed", Notice(reason=reason, message=message))

    async with serving.serve(server.build(attempt, token), sock):
        try:
            work = leader.oversee(attempt.run, stop) if leader else attempt.run(stop)
            if await race(work, _keep_status(attempt)):
                code, report = (
                    0,
                    monitor.final_report("Succeeded", attempt.context.holdups.get("NoSignal")),
                )
            else:
                unsaved = attempt.context.holdups.get(CHECKPOINT_FAILED)
                code, report = EXIT_STOPPED, monitor.final_report("Stopped", unsaved)
        except JobError as error:
            code, report = failed(EXIT_PERMANENT, error.reason, error.message)
        except Superseded as error:
            return failed(1, "Superseded", str(error))
        except PodLost as error:
            code, report = failed(EXIT_WORKER_LOST, "WorkerLost", str(error))
            if isinstance(error, PodLeft):
                report.state = "Stopped"
        except RankLost as error:
            code, report = failed(1, "RankLost", str(error))
        except ChildDied as error:
            code, report = failed(1, "LearnerDied", f"the learner ended: {error}")
        except ChildError as error:
            log.error("%s", error)
            code, report = failed(1, "LearnerFailed", str(error).strip().splitlines()[-1])
        except Exception as error:
            log.exception("the coordinator crashed")
            code, report = failed(1, "TrainerCrashed", f"{type(error).__name__}: {error}")
        try:
            await _write_status(attempt, report)
        except Exception as problem:
            log.warning("status.json does not say %s: %s", report.state, problem)
    return code, report


async def _keep_status(attempt: Attempt) -> None:
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        with contextlib.suppress(Exception):  # the recorder reports storage faults
            await _write_status(attempt, attempt.monitor.report())


async def _write_status(attempt: Attempt, report: Report) -> None:
    phase: Phase = "Suspended" if report.state == "Stopped" else report.state
    message = report.notice.message if report.notice else ""
    status = Status(**dict(report.progress), phase=phase, message=message, attempt=report.attempt)
    if attempt.folder:
        await whole_in_thread(attempt.folder.write_status, status)


def termination_message(report: Report) -> str:
    """Kubernetes keeps only 4 KiB of it, so the least important parts go until it fits."""
    report = report.model_copy(deep=True)
    while len((text := report.model_dump_json(exclude_none=True)).encode()) > TERMINATION_BYTES:
        if report.warnings:
            report.warnings.pop()
        elif report.notice and len(report.notice.message) > 500:
            report.notice.message = report.notice.message[: len(report.notice.message) * 3 // 4]
        elif report.progress.evaluation:
            report.progress.evaluation.pop()
        else:
            break
    return text


def main(**parts: Any) -> None:
    """`parts` replace defaults in `AttemptOptions`."""
    parser = argparse.ArgumentParser("rljob.coordinator", description="Runs one attempt at a job.")
    add = parser.add_argument
    add("--settings", type=Path, required=True, help="the spec and its generation, as JSON")
    add("--output", required=True, help="the run's folder or URL")
    add("--location", help="how the status names it")
    add("--attempt", type=int, required=True)
    add("--code", type=Path, help="the user's files")
    add("--port", type=int, default=COORDINATOR_PORT)
    add("--fd", type=int, help="an inherited listening socket, in place of --port")
    add("--termination-log", type=Path, help="gets the last report")
    add("--ray-host", help="this pod's IP address; the ranks then run under Ray Train")
    args = parser.parse_args()
    token = serving.prepare_process()
    group_token = os.environ.pop(GROUP_TOKEN_VARIABLE, "")
    if args.ray_host and not group_token:
        parser.error(f"--ray-host needs a token in {GROUP_TOKEN_VARIABLE}")
    settings = Settings.model_validate_json(args.settings.read_bytes())

    async def start(scratch: Path) -> int:
        location = args.location or args.output
        module = (
            "rljob.learner"
            if settings.spec.trainer.ranks == 1
            else "rljob.learner.distributed.local"
        )
        chosen: dict[str, Any] = {"start_learner": functools.partial(Child.start, module)}
        context, leader = Context(settings, args.attempt), None
        if args.ray_host:
            leader = Leader(context, args.ray_host, group_token, scratch)
            start_task = functools.partial(Task.start, spread=leader.spread)
            chosen = {"start_learner": leader.start_learner, "start_task": start_task}
        options = AttemptOptions(args.output, location, scratch, token, args.code, **chosen | parts)
        attempt = Attempt(context, options)
        sock = serving.listener(args.port, args.fd)
        code, report = await run(attempt, sock, token, stop_on_signals(), leader)
        if args.termination_log:
            args.termination_log.write_text(termination_message(report))
        return code

    with tempfile.TemporaryDirectory(prefix="rljob-", ignore_cleanup_errors=True) as scratch:
        code = asyncio.run(start(Path(scratch)))
    sys.exit(code)
