"""Installs `code.requirements` beside the trainer's own packages, which stay as they are."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from typing import Any

from rljob.core.errors import LASTING_WORDS, ClassifiedError, JobError, Reason, TransientError
from rljob.core.redact import redact
from rljob.core.workspace import Workspace

ALREADY_IMPORTED = ("numpy", "pydantic")
"""The packages that cannot be replaced, as a worker loads them before it sees the user's."""
OUTAGE = re.compile(
    r"(?:Could not fetch URL|HTTP error|ERROR:|fatal:).*"
    r"(?:Max retries exceeded|[Cc]onnection|timed out|\b(?:429|5\d\d) (?:Client|Server) Error"
    r"|Could not resolve host|Failed to connect|returned error: (?:429|5\d\d)).*"
)
"""How pip and git log a server that is away. On its output, pip says "no matching distribution"."""


def install(requirements: list[str], workspace: Workspace) -> dict[str, str]:
    """Install what is missing, and return the version of each package that this added."""
    # `--target` alone would fetch every dependency again, torch too. So first ask what is missing.
    pins = [f"{name}=={version(name)}" for name in ALREADY_IMPORTED]
    report = workspace.packages.with_suffix(".json")
    _pip(workspace, "--dry-run", f"--report={report}", "--", *requirements, *pins)
    if missing := json.loads(report.read_bytes())["install"]:
        _pip(workspace, "--no-deps", f"--target={workspace.packages}", "--", *map(_pinned, missing))
    return {f"the package {item['metadata']['name']}": _version(item) for item in missing}


def _version(item: dict[str, Any]) -> str:
    commit = item["download_info"].get("vcs_info", {}).get("commit_id")
    return str(commit or item["metadata"]["version"])


def _pinned(item: dict[str, Any]) -> str:
    if not item["is_direct"]:
        return f"{item['metadata']['name']}=={item['metadata']['version']}"
    origin = item["download_info"]
    url: str = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def _pip(workspace: Workspace, *arguments: str) -> None:
    (log := workspace.packages.with_suffix(".log")).write_text("")
    options = ("--quiet", "--no-input", "--disable-pip-version-check", f"--log={log}")
    command = [sys.executable, "-P", "-m", "pip", "install", *options, *arguments]
    done = subprocess.run(command, cwd=workspace.code, capture_output=True, text=True)
    if done.returncode:
        raise pip_failure("code.requirements", log.read_text(errors="replace"), done.stderr)


def pip_failure(subject: str, log: str, errors: str) -> ClassifiedError:
    """Classify a failed install by pip's log. `errors` is what it printed."""
    if (outage := OUTAGE.search(log)) and not any(word in log for word in LASTING_WORDS):
        problem = f"{subject}: pip cannot reach a server: {outage[0][-600:]}"
        return TransientError(Reason.SOURCE_UNAVAILABLE, redact(problem))
    return JobError(Reason.INVALID_CODE, redact(f"{subject}: pip failed: {errors.strip()[-800:]}"))
