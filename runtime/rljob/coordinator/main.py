"""Runs the coordinator, and says how it ended."""

import argparse
import asyncio
import contextlib
import functools
import logging
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

from rljob import serving
from rljob.api.errors import EXIT_PERMANENT, EXIT_STOPPED, JobError
from rljob.api.status import Phase, Status
from rljob.api.wire import COORDINATOR_PORT, Notice, Report, Settings
from rljob.channel import Child, ChildDied, ChildError
from rljob.concurrency import race, stop_on_signals
from rljob.coordinator import server
from rljob.coordinator.attempt import Attempt, Options
from rljob.coordinator.context import Context, Superseded
from rljob.coordinator.recorder import CHECKPOINT_FAILED
from rljob.learner.results import RankLost

log = logging.getLogger(__name__)
TERMINATION_BYTES = 4096
STATUS_SECONDS = 5


async def run(
    attempt: Attempt, sock: socket.socket, token: str, stop: asyncio.Event
) -> tuple[int, Report]:
    """Return the exit code and the last report."""
    monitor = attempt.monitor

    def failed(code: int, reason: str, message: str) -> tuple[int, Report]:
        log.error("%s: %s", reason, message)
        return code, monitor.final_report("Failed", Notice(reason=reason, message=message))

    async with serving.serve(server.build(attempt, token), sock):
        try:
            if await race(attempt.run(stop), _keep_status(attempt)):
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
        await _write_status(attempt, report)
    return code, report


async def _keep_status(attempt: Attempt) -> None:
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        await _write_status(attempt, attempt.monitor.report())


async def _write_status(attempt: Attempt, report: Report) -> None:
    phase: Phase = "Suspended" if report.state == "Stopped" else report.state
    message = report.notice.message if report.notice else ""
    status = Status(**dict(report.progress), phase=phase, message=message, attempt=report.attempt)
    if attempt.folder:
        with contextlib.suppress(Exception):  # the recorder reports storage faults
            await asyncio.to_thread(attempt.folder.write_status, status)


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
    """`parts` replace defaults in `Options`."""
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
    args = parser.parse_args()
    token = serving.prepare_process()
    settings = Settings.model_validate_json(args.settings.read_bytes())

    async def start(scratch: Path) -> int:
        location = args.location or args.output
        module = "rljob.learner" if settings.spec.trainer.ranks == 1 else "rljob.learner.local"
        chosen = {"start_learner": functools.partial(Child.start, module)} | parts
        options = Options(args.output, location, scratch, token, args.code, **chosen)
        attempt = Attempt(Context(settings, args.attempt), options)
        sock = serving.listener(args.port, args.fd)
        code, report = await run(attempt, sock, token, stop_on_signals())
        if args.termination_log:
            args.termination_log.write_text(termination_message(report))
        return code

    with tempfile.TemporaryDirectory(prefix="rljob-", ignore_cleanup_errors=True) as scratch:
        code = asyncio.run(start(Path(scratch)))
    sys.exit(code)
