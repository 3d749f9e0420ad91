"""Real OpenEnv servers on loopback. `games.py` says which there are."""

import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

PROGRAMS = Path(sys.prefix, "openenv/bin")
QUIET = {
    "PATH": str(PROGRAMS),  # `openenv init` would run any uv, which asks a package index
    "ENABLE_WEB_INTERFACE": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_LOG_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


class OpenEnvServer:
    def __init__(self, folder, certificate=None):
        """With the file of a certificate, beside which is its `key.pem`, it speaks TLS."""
        if not PROGRAMS.exists():
            pytest.skip("needs OpenEnv in .venv/openenv; `make install` provides it")
        self._folder, self._port = folder, 0
        self._tls = [certificate, Path(certificate).with_name("key.pem")] if certificate else []
        init = [PROGRAMS / "openenv", "init", "echo", "--output-dir", folder]
        subprocess.run(init, env=QUIET, check=True, capture_output=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with socket.create_server(("127.0.0.1", self._port)) as listener:
            self._port, number = listener.getsockname()[1], listener.fileno()
            games = Path(__file__).with_name("games.py")
            command = [PROGRAMS / "python", "-P", games, str(number), self._folder, *self._tls]
            self._process = subprocess.Popen(command, env=QUIET, pass_fds=[number])
        self.seen()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def url(self, path, start="http://"):
        return f"{start}127.0.0.1:{self._port}/{path}"

    def seen(self):
        url = self.url("seen", "https://" if self._tls else "http://")
        trusted = ssl.create_default_context(cafile=self._tls[0]) if self._tls else True
        return httpx.post(url, timeout=120, verify=trusted, trust_env=False).json()
