"""What pip installs works with no checkout in sight."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
IMPORT_EVERYTHING = """
import importlib, pkgutil, sys
for name in sys.argv[1:]:
    package = importlib.import_module(name)
    assert package.__file__.startswith(sys.prefix), package.__file__
    for module in pkgutil.walk_packages(package.__path__, name + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
"""


def run(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """A git repository of the files that a commit of this checkout would hold."""
    folder = tmp_path / "source"
    folder.mkdir()
    for name in ("README.md", "pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("operator", "runtime"):
        shutil.copytree(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Test", cwd=folder)
    return folder


def install(folder, *requirements):
    """Into a new environment, whose `bin` is returned."""
    venv.create(folder / "venv")
    programs = folder / "venv/bin"
    run(
        *(sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"),
        *("-c", ROOT / "constraints.txt", *requirements),
        cwd=folder,
    )
    return programs


def test_the_wheel_runs_the_operator_and_the_sidecar_without_torch(source, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    shutil.rmtree(source)
    programs = install(tmp_path, f"rljob-{VERSION}-py3-none-any.whl[operator]")
    python = programs / "python"

    assert run(programs / "rljob", "--version", cwd=tmp_path).stdout == f"rljob {VERSION}\n"
    assert run(python, "-c", "import torch", cwd=tmp_path, check=False).returncode == 1
    light = ("rljob.api", "rljob.sidecar", "rljob_operator")
    run(python, "-c", IMPORT_EVERYTHING, *light, cwd=tmp_path)
    for module in ("rljob.sidecar", "rljob_operator"):
        assert "usage" in run(python, "-m", module, "--help", cwd=tmp_path).stdout.lower()

    run(programs / "rljob", "report", ROOT / "tests/compatibility/released/finished", cwd=tmp_path)
    assert "class Chart" in (tmp_path / "finished.html").read_text()

    manifest = ROOT / "examples/quickstart/job.yaml"
    done = run(programs / "rljob", "run", manifest, "--output=run", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "`trainer` extra" in done.stderr


def test_an_install_from_a_git_url_validates_a_job(source, tmp_path):
    from tests.models import tiny_model

    programs = install(tmp_path, "--no-deps", f"rljob @ git+{source.as_uri()}")
    shutil.rmtree(source)
    # The trainer's libraries are gigabytes, so they are borrowed.
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    (site / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))

    task = shutil.copytree(ROOT / "examples/quickstart", tmp_path / "task")
    manifest = task / "job.yaml"
    model = str(tiny_model(tmp_path / "model"))
    manifest.write_text(manifest.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))

    run(programs / "python", "-c", IMPORT_EVERYTHING, "rljob.coordinator", cwd=tmp_path)
    assert "List:" in run(programs / "rljob", "validate", manifest, cwd=tmp_path).stdout
