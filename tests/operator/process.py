"""The operator as a process, with the chart's account and settings, behind a proxy of ours."""

import asyncio
import json
import os
import re
import socket
import ssl
import subprocess
import sys
from collections import Counter
from pathlib import Path

import aiohttp
import httpx
from aiohttp import web

from tests.operator import forked
from tests.operator.cluster import until

NAMESPACE, NAME = "rljob-system", "rljob-operator"


class Proxy:
    """Records the operator's requests, and can freeze its watches, misdirect it or act on them."""

    def __init__(self, cluster, loop):
        self.writes = []
        self.reads = Counter()
        self.frozen = set()
        self.reroute = lambda path: path
        self.after_write = lambda: None
        self._cluster = cluster
        self._session = loop.run(self._connect())
        self._server = loop.serve(self._handle, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.addresses[0][1]}"

    async def _connect(self):
        tls = ssl.create_default_context(cafile=self._cluster.ca)
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def close(self):
        await self._server.cleanup()
        await self._session.close()

    async def _handle(self, request):
        names = ("Authorization", "Content-Type", "Accept")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        url, data = self._cluster.server + self.reroute(request.raw_path), await request.read()
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=data or None
            ) as answer:
                if request.method == "GET":
                    self.reads[request.path] += 1
                elif "/leases" not in request.path:
                    self.writes.append((request.method, request.path, answer.status))
                    if answer.ok:
                        self.after_write()
                response.set_status(answer.status)
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    while "watch" in request.query and request.url.name in self.frozen:
                        await asyncio.sleep(0.1)
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response


class Operator:
    """As its pod runs it."""

    def __init__(self, cluster, folder, server=None):
        self.cluster, self.folder = cluster, folder
        self.process = None
        folder.mkdir(exist_ok=True)
        self.log = folder / "operator.log"
        settings = cluster.get("ConfigMap", NAMESPACE, NAME)["data"]["config.yaml"]
        (folder / "config.yaml").write_text(settings)
        token = cluster.token(NAMESPACE, NAME)
        address = {"server": server or cluster.server, "certificate-authority": str(cluster.ca)}
        kubeconfig = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": address}],
            "users": [{"name": "it", "user": {"token": token}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        flags = [f"--config={self.folder}/config.yaml", "--host=127.0.0.1", f"--port={self.port}"]
        self.log.write_text("")
        self.process = self._spawn(flags, {"KUBECONFIG": str(self.folder / "kubeconfig")})
        return self

    def _spawn(self, flags, environment):
        command = [sys.executable, "-m", "rljob_operator", *flags]
        with self.log.open("a") as log:
            return subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)

    def wait_until_working(self):
        until(lambda: "Reconciling" in self.log.read_text(), describe=self.log.read_text)

    def peak_memory(self):
        """In MiB."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    def health(self, probe="healthz"):
        try:
            return self._get(probe).status_code
        except httpx.TransportError:
            return None

    def metrics(self):
        return self._get("metrics").text

    def _get(self, path):
        # It is plain HTTP, and to load the system's certificates takes most of a request's time.
        return httpx.get(f"http://127.0.0.1:{self.port}/{path}", trust_env=False, verify=False)

    def stop(self):
        if self.alive:
            self.process.terminate()
            self.process.wait(60)


class QuickOperator(Operator):
    """The same program, which starts at once and waits less."""

    def _spawn(self, flags, environment):
        return forked.start(flags, environment, self.log)
