"""Fetches the agent's files, and gives it a Python environment of its own."""

from __future__ import annotations

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path
from typing import Any

from rljob.task.agents.sandbox.link import CODE, FAULTS, SETUP, Link

LOG_BYTES = 200_000


class PipFailed(Exception):
    def __init__(self, words: str, log: str) -> None:
        super().__init__(words)
        self.log = log


def fetch(link: Link, home: Path) -> dict[str, Any]:
    """The agent's setup, with its files in the folder that it names."""
    while True:
        try:
            setup: dict[str, Any] = link.ask(SETUP)
            setup["folder"] = str(_download(link, home / "code"))
            return setup
        except (*FAULTS, tarfile.TarError) as fault:
            link.pause(fault)


def _download(link: Link, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tarfile.open(fileobj=link.receive(link.send(CODE)), mode="r|") as tar:
        tar.extraction_filter = lambda entry, _: entry  # it is the trainer's own archive
        tar.extractall(folder)
    return folder


def make_environment(setup: dict[str, Any], home: Path) -> Path:
    """Make a virtual environment, and return its Python. Packages that it lacks come from ours."""
    root = home / "venv"
    venv.create(root, symlinks=True)
    python, paths = root / "bin" / "python", {"base": str(root), "platbase": str(root)}
    # `system_site_packages` would miss those of a virtual environment that we run in ourselves.
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in _site_folders()]
    Path(sysconfig.get_path("purelib", "posix_prefix", paths), "~outer.pth").write_text(
        "".join(lines)
    )
    os.environ["VIRTUAL_ENV"] = str(root)
    os.environ["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    if setup["requirements"]:
        _install(python, setup, home / "pip.log")
    return python


def _site_folders() -> list[str]:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return [folder for folder in sys.path if folder in folders]


def _install(python: Path, setup: dict[str, Any], log: Path) -> None:
    print(
        "installing the agent's requirements:", *setup["requirements"], file=sys.stderr, flush=True
    )
    log.touch()
    options = ["--quiet", "--no-input", "--disable-pip-version-check", f"--log={log}"]
    command = [str(python), "-m", "pip", "install", *options, "--", *setup["requirements"]]
    done = subprocess.run(command, cwd=setup["folder"], capture_output=True, text=True)
    if done.returncode:
        raise PipFailed(done.stderr, log.read_text(errors="replace")[-LOG_BYTES:])
