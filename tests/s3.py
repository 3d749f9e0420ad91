"""A real S3 server: seaweedfs, on loopback."""

import contextlib
import json
import socket
import subprocess
import time
import uuid
from dataclasses import dataclass

import s3fs

SERVERS = ("master", "volume", "filer", "s3")


@dataclass
class Server:
    endpoint: str

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        return s3fs.S3FileSystem(
            key="tests",
            secret="not-a-secret",
            client_kwargs={"endpoint_url": self.endpoint, "region_name": "us-east-1"},
            skip_instance_cache=True,
        )

    def new_bucket(self):
        self.client().mkdir(name := f"bucket-{uuid.uuid4().hex[:8]}")
        return f"s3://{name}"


@contextlib.contextmanager
def serve(folder):
    keys = [{"accessKey": "tests", "secretKey": "not-a-secret"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{server}.port{kind}" for server in SERVERS for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=200", "-volume.minFreeSpace=0"),
        "-master.peers=none",  # else the first write waits 15 s for an election
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 180
        while not _accepts(ports["-s3.port"]):
            assert process.poll() is None, (folder / "weed.log").read_text()
            assert time.monotonic() < deadline, "seaweedfs did not start"
            time.sleep(0.2)
        yield Server(f"http://127.0.0.1:{ports['-s3.port']}")
    finally:
        process.kill()
        process.wait()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in socks]


def _accepts(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0
