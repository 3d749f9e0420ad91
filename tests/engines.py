"""Real vLLM servers for tests, started as a job starts them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from rljob.api.engine import ENGINE_CONFIG, engine_command, engine_environment


def require_vllm():
    if not shutil.which("vllm"):
        pytest.skip("needs a `vllm` on PATH that runs on this machine; `make test` provides one")


class RealEngine:
    def __init__(self, spec, folder, config):
        self.spec, self.folder, self.address = spec, folder, str(folder / "socket")
        transport = httpx.HTTPTransport(uds=self.address)
        self.client = httpx.Client(transport=transport, base_url="http://localhost", timeout=300)
        (folder / ENGINE_CONFIG).write_text(json.dumps(config))
        listen = [f"--uds={self.address}"]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                engine_command(spec, vllm="vllm", folder=str(folder), listen=listen),
                env=os.environ | engine_environment(spec),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()[-20_000:]

    @property
    def processes(self):
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return self
            time.sleep(0.2)
        raise AssertionError(f"vLLM did not start:\n{self.log}")


@contextlib.contextmanager
def real_engine(spec, config=None):
    """It starts in the background: call `wait`. `config` is what a sidecar would write for it."""
    require_vllm()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        engine = RealEngine(spec, Path(folder), config or {})
        try:
            yield engine
            assert engine.process.poll() is None, f"vLLM died:\n{engine.log}"
        finally:
            engine.client.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(engine.process.pid, signal.SIGKILL)
            engine.process.wait()
