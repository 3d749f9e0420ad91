"""The episodes of one sandbox, each with a fresh process and a fresh copy of the agent's files."""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from rljob.core.processes.keeper import END, fork_worker
from rljob.task.agents.sandbox.agent import RESULT, LoadedAgent

WORDS_BYTES = 2000
OUTPUT_BYTES = 16 << 20
"""Output beyond this is dropped from the front, so that it cannot fill the disk."""
STREAMS = {1: "stdout", 2: "stderr"}


class Episodes:
    def __init__(self, agent: LoadedAgent, code: Path, home: Path) -> None:
        self._agent, self._code, self._home = agent, code, home
        self.running: dict[int, str] = {}
        """Their ids, by the process ids of their keepers."""

    def start(self, id: str, key: str, input: dict[str, Any]) -> None:
        (files := self._home / id).mkdir(parents=True)
        for name in STREAMS.values():
            (files / name).touch()
        sys.stdout.flush()
        if pid := os.fork():
            self.running[pid] = id
        else:
            self._play(key, input, files)

    def stop(self, ids: list[str]) -> None:
        for pid, id in self.running.items():
            if id in ids:
                os.kill(pid, END)

    def reap(self) -> list[dict[str, Any]]:
        """Report the episodes that have ended since the last time, and remove their folders."""
        ended = []
        for pid, status in iter(_ended_child, None):
            if id := self.running.pop(pid, None):
                ended.append(self._report(id, os.waitstatus_to_exitcode(status)))
                if not os.fork():  # a large folder must not hold the others up
                    shutil.rmtree(self._home / id, ignore_errors=True)
                    os._exit(0)
        for id in self.running.values():
            for name in STREAMS.values():
                _trim(self._home / id / name)
        return ended

    def _report(self, id: str, code: int) -> dict[str, Any]:
        files = self._home / id
        out, errors = _tail(files / "stdout"), _tail(files / "stderr", WORDS_BYTES)
        result = out.rpartition("\n")[2] if self._agent.command else _tail(files / RESULT)
        words = "\n".join(filter(None, [out[-WORDS_BYTES:], errors]))
        return {"id": id, "code": code, "result": _brief(result), "words": words}

    def _play(self, key: str, input: dict[str, Any], files: Path) -> NoReturn:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            for descriptor, name in STREAMS.items():
                os.dup2(os.open(files / name, os.O_WRONLY | os.O_APPEND), descriptor)
            fork_worker()
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            shutil.copytree(self._code, files / "work")
            os.chdir(files / "work")
            (files / "tmp").mkdir()
            os.environ["TMPDIR"] = str(files / "tmp")
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
            self._agent.run(key, input, files)
            code = 0
        except SystemExit as exit:
            code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
            print(exit, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _ended_child() -> tuple[int, int] | None:
    try:
        pid, status = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, status) if pid else None


def _brief(result: str) -> str:
    """A result in JSON, with only what can be a reward or a metric."""
    try:
        value = json.loads(result)
    except (ValueError, RecursionError):
        return ""
    if isinstance(value, dict) and "score" in value:
        numbers = {name: one for name, one in value.items() if isinstance(one, (int, float))}
        return json.dumps({"score": value["score"], **numbers})
    return result if len(result) < WORDS_BYTES else json.dumps(result[:80])


def _tail(path: Path, size: int = OUTPUT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size).decode(errors="replace").strip()
    except OSError:
        return ""


def _trim(path: Path) -> None:
    try:
        if path.stat().st_size > OUTPUT_BYTES:
            path.write_text(_tail(path, WORDS_BYTES) + "\n")
    except OSError:
        pass  # the episode has removed it
