"""Installs `code.requirements` beside the trainer's own packages, which stay as they are."""

import json
import subprocess
import sys
from importlib.metadata import version
from typing import Any

from rljob.core.errors import JobError, Reason, TransientError
from rljob.task.code.workspace import Workspace

ALREADY_IMPORTED = ("numpy", "pydantic")
"""The packages that cannot be replaced, as a worker loads them before it sees the user's."""


def install(requirements: list[str], workspace: Workspace) -> None:
    # `--target` alone would fetch every dependency again, torch too. So first ask what is missing.
    pins = [f"{name}=={version(name)}" for name in ALREADY_IMPORTED]
    report = workspace.packages.with_suffix(".json")
    _pip(workspace, "--dry-run", f"--report={report}", "--", *requirements, *pins)
    if missing := [_pinned(item) for item in json.loads(report.read_bytes())["install"]]:
        _pip(workspace, "--no-deps", f"--target={workspace.packages}", "--", *missing)


def _pinned(item: dict[str, Any]) -> str:
    if not item["is_direct"]:
        return f"{item['metadata']['name']}=={item['metadata']['version']}"
    origin = item["download_info"]
    url: str = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def _pip(workspace: Workspace, *arguments: str) -> None:
    options = ("--quiet", "--no-input", "--disable-pip-version-check")
    command = [sys.executable, "-P", "-m", "pip", "install", *options, *arguments]
    done = subprocess.run(command, cwd=workspace.code, capture_output=True, text=True)
    if done.returncode:
        problem = f"code.requirements: pip failed: {done.stderr.strip()[-800:]}"
        if "Retrying (Retry" in done.stderr:
            raise TransientError(Reason.SOURCE_UNAVAILABLE, problem)
        raise JobError(Reason.INVALID_CODE, problem)
