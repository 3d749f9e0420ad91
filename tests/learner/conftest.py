import functools
import os
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import flex_attention

from rljob.core.workspace import Workspace
from tests.models import tiny_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A tiny model's folder, by family. Each is written once."""

    built = {}

    def build(family="qwen3", **config):
        if (key := repr((family, config))) not in built:
            built[key] = tiny_model(tmp_path_factory.mktemp(family), family, **config)
        return built[key]

    return build


@pytest.fixture(scope="session")
def dense(model_of):
    return model_of("qwen3")


@pytest.fixture(scope="module")
def own_group():
    """A sharded learner on its own makes a process group for its device, which must not stay."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def compiling_with(monkeypatch):
    """FlexAttention refuses a backward pass on a CPU, but only Inductor lacks one."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    yield lambda backend: monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=backend)
    )
    torch.compiler.reset()


@pytest.fixture
def code_with(tmp_path, monkeypatch):
    """Makes the workspaces of a job whose `algo.py` has this source. The first is another pod's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, os.environ.get(name, ""))

    def code_with(source):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code/algo.py").write_text("import torch\n" + textwrap.dedent(source))
        sys.modules.pop("algo", None)
        return [Workspace(tmp_path / name, tmp_path / "packages") for name in ("away", "code")]

    yield code_with
    sys.modules.pop("algo", None)
