import json
import os
import socket
import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from rljob.api.task import Dataset
from rljob.core.workspace import Workspace
from rljob.task import task as task_module
from rljob.task.data.loader import DatasetLoader
from rljob.task.data.rows import Rows
from tests.models import byte_tokenizer
from tests.task.helpers import make_spec, spare_processes, write


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """All that a task needs of a model. A token's id is its byte."""
    folder = tmp_path_factory.mktemp("model")
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    return folder


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def refusing():
    """An address on loopback that takes no connection."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate's file, and a server's context that presents it."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    return SimpleNamespace(file=str(folder / "certificate.pem"), context=context)


@pytest.fixture
async def start(tmp_path, tokenizer_folder, monkeypatch):
    """Starts tasks from files and spec fields. Only user code gets processes, unless asked."""
    tasks = []

    async def start(files=None, *, archive=None, all_processes=False, spread=None, **fields):
        folder = tmp_path / "job"
        write(folder, {"data.jsonl": '{"prompt": "Hi", "answer": "4"}\n'} | (files or {}))
        with monkeypatch.context() as patch:
            if not all_processes:
                spare_processes(patch)
            spec = make_spec(tokenizer_folder, **fields)
            config = Path(spec.model.name, "config.json")
            task = await task_module.Task.start(
                spec,
                config=json.loads(config.read_text()) if config.exists() else None,
                folder=folder,
                archive=archive,
                commit=None,
                scratch=tmp_path / "scratch",
                spread=spread,
            )
        tasks.append(task)
        return task

    yield start
    for task in tasks:
        await task.close()


@pytest.fixture
def read(tmp_path):
    def read(files, source=None, answers="all", blind=None, **fields):
        write(tmp_path / "code", files)
        loader = DatasetLoader(None, Workspace(tmp_path / "code", tmp_path / "packages"), blind)
        dataset = Dataset(source=source or next(iter(files)), **fields)
        path = tmp_path / f"rows-{len(list(tmp_path.iterdir()))}"
        return Rows(loader.read(dataset, path, answers, None))

    return read
